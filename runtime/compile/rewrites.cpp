#include "runtime/compile/rewrites.h"

#include <algorithm>
#include <set>

namespace millrace::compile {
namespace {

bool is_same_view(const View& a, const View& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.has_layout_of(b);
}

/// Whether it could overwrite that input with its first output, element by element.
bool can_overwrite(const Node& node, std::size_t input) {
  if (node.is<Normalize>()) {
    return input == kImages || input == Normalize::kResidual;
  }
  return node.is<Map>() || (node.is<NormalizeBackward>() && input == NormalizeBackward::kGradient);
}

/// Some of libtorch's kernels take the layout of a gradient on trust.
bool takes_any_layout(Node& node) {
  static const std::set<std::string_view> kKnown{
      "aten::convolution_backward", "aten::max_pool2d_with_indices_backward", "aten::mean",
      "aten::native_batch_norm_backward", "aten::sum"};
  const LibtorchCall* const call = node.as<LibtorchCall>();
  return call == nullptr || call->op.hasTag(at::Tag::pointwise) ||
         kKnown.contains(call->op.schema().name());
}

void remove_copies(Graph& graph) {
  Uses uses(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    if (!node.is<Map>() || node.as<Map>()->formula.function != kernels::Function::copy) {
      continue;
    }
    const View source = node.inputs.front();
    const View copy = node.outputs.front();
    const Role role = graph.role_of(source);
    // The next stage may change what is returned.
    if ((role == Role::temporary || role == Role::input) && graph.covers(source) &&
        graph.role_of(copy) == Role::temporary && graph.covers(copy) &&
        copy.has_layout_of(source) && uses.writers[copy.buffer].size() == 1 &&
        !uses.is_returned[copy.buffer] && !uses.is_returned[source.buffer] &&
        !uses.is_written_between(source, position, static_cast<int>(graph.nodes.size()))) {
      node = {};
      graph.rename(copy.buffer, source.buffer, position);
    }
  }
}

}  // namespace

void keep_gradients_channels_last(Graph& graph) {
  const Uses uses(graph);
  const auto asks_for_it = [](const View& input) {
    const auto repeats = [&](int axis) {
      return input.sizes[axis] == 1 || input.strides[axis] == 0;
    };
    return input.dim() == 4 && (input.is_channels_last() || (repeats(2) && repeats(3)));
  };
  for (Node& node : std::span(graph.nodes).subspan(graph.end_of_forward())) {
    const LibtorchCall* const call = node.as<LibtorchCall>();
    if (call == nullptr || !call->op.hasTag(at::Tag::pointwise) || node.outputs.size() != 1 ||
        call->result_slots.empty() || node.outputs.front().dim() != 4 ||
        !graph.covers(node.outputs.front()) || std::ranges::none_of(node.inputs, asks_for_it)) {
      continue;
    }
    const View old = node.outputs.front();
    std::vector<View*> views{&node.outputs.front()};
    bool is_allowed = true;
    for (const int reader : uses.readers[old.buffer]) {
      is_allowed = is_allowed && takes_any_layout(graph.nodes[reader]);
      graph.nodes[reader].for_each_view([&](View& view) {
        if (view.buffer == old.buffer) {
          views.push_back(&view);
        }
      });
    }
    if (is_allowed &&
        std::ranges::all_of(views, [&](const View* view) { return is_same_view(*view, old); })) {
      std::ranges::for_each(views, [&](View* view) { *view = old.channels_last(); });
    }
  }
}

void undo_in_place(Graph& graph) {
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    if (!node.is<Map>()) {
      continue;
    }
    View& output = node.outputs.front();
    const Role role = graph.role_of(output);
    if ((role == Role::temporary || role == Role::input) && graph.covers(output) &&
        std::ranges::count(node.inputs, output.buffer, &View::buffer) > 0) {
      const int old = std::exchange(output, graph.add_temporary(output)).buffer;
      graph.rename(old, output.buffer, position + 1);
    }
  }
}

void redo_in_place(Graph& graph) {
  Uses uses(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    for (std::size_t i = 0; i < node.inputs.size() && !node.outputs.empty(); ++i) {
      const View input = node.inputs[i];
      const View output = node.outputs.front();
      const auto is_in_the_way = [&](const View& other) {
        return other.buffer == input.buffer && !is_same_view(other, input);
      };
      if (can_overwrite(node, i) && graph.covers(input) && graph.covers(output) &&
          input.has_layout_of(output) && graph.role_of(input) == Role::temporary &&
          graph.role_of(output) == Role::temporary && !uses.is_returned[input.buffer] &&
          uses.readers[input.buffer].back() == position &&
          !uses.is_written_between(input, position - 1, static_cast<int>(graph.nodes.size())) &&
          uses.writers[output.buffer].front() == position &&
          std::ranges::none_of(node.inputs, is_in_the_way)) {
        graph.rename(output.buffer, input.buffer, position);
        std::ranges::copy(uses.readers[output.buffer],
                          std::back_inserter(uses.readers[input.buffer]));
        uses.writers[input.buffer] = uses.writers[output.buffer];
        uses.is_returned[input.buffer] = uses.is_returned[output.buffer];
        break;
      }
    }
  }
}

void remove_needless_nodes(Graph& graph) {
  remove_copies(graph);
  std::vector<bool> is_read(graph.buffers.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto matters = [&](const View& output) {
      return output && (is_read[output.buffer] || graph.role_of(output) != Role::temporary);
    };
    // A draw decides the numbers of the layer's next one.
    const bool draws = node->is<LibtorchCall>() && node->as<LibtorchCall>()->draws;
    if (!node->outputs.empty() && !draws && std::ranges::none_of(node->outputs, matters)) {
      *node = {};
    }
    for (const View& input : node->inputs) {
      if (input) {
        is_read[input.buffer] = true;
      }
    }
  }
  std::erase_if(graph.nodes, std::mem_fn(&Node::is<Removed>));
}

void split_backward(Graph& graph) {
  const int first = graph.end_of_forward() + 1;
  std::vector<bool> is_read(graph.buffers.size());
  std::vector<bool> is_written(graph.buffers.size());
  std::vector<bool> can_wait(graph.nodes.size());
  for (int position = static_cast<int>(graph.nodes.size()) - 1; position >= first; --position) {
    Node& node = graph.nodes[position];
    // The order of the additions to a gradient does not matter.
    const auto is_among = [&](const std::vector<bool>& later) {
      return [&](const View& view) {
        return view && later[view.buffer] && graph.role_of(view) != Role::gradient;
      };
    };
    can_wait[position] = !node.is<Return>() &&
                         std::ranges::none_of(node.outputs, is_among(is_read)) &&
                         std::ranges::none_of(node.outputs, is_among(is_written)) &&
                         std::ranges::none_of(node.inputs, is_among(is_written));
    if (!can_wait[position]) {
      node.for_each_view([&](const View& view) { is_read[view.buffer] = true; });
      for (const View& output : node.outputs) {
        if (output) {
          is_written[output.buffer] = true;
        }
      }
    }
  }

  std::vector<Node> second_half;
  std::vector<bool> comes_late(graph.buffers.size());
  for (int position = first; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    // A gradient that is ready would only take memory while it waits.
    if (can_wait[position] && (!node.is<Accumulate>() || comes_late[node.inputs.front().buffer])) {
      node.for_each_view([&](const View& view) { comes_late[view.buffer] = true; });
      second_half.push_back(std::exchange(node, {}));
    }
  }
  std::erase_if(graph.nodes, std::mem_fn(&Node::is<Removed>));
  std::ranges::move(second_half, std::back_inserter(graph.nodes));
  graph.nodes.push_back({Return{}});
}

}  // namespace millrace::compile
