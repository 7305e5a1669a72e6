#include "runtime/compile/graph.h"

#include <algorithm>

namespace millrace::compile {

View Graph::add_temporary(View dense) {
  dense.buffer = static_cast<int>(buffers.size());
  dense.offset = 0;
  buffers.push_back({.bytes = dense.extent()});
  return dense;
}

View Graph::add_constant(const at::Tensor& tensor) {
  View view = View::of(tensor, static_cast<int>(buffers.size()));
  buffers.push_back({Role::constant, static_cast<int>(constants.size()), view.extent()});
  constants.push_back(tensor);
  return view;
}

bool Graph::covers(const View& view) const {
  return view && view.offset == 0 && view.extent() == buffers[view.buffer].bytes && view.is_dense();
}

int Graph::end_of_forward() const {
  return static_cast<int>(std::ranges::find_if(nodes, &Node::is<Return>) - nodes.begin());
}

void Graph::rename(int from, int to, int first_node) {
  for (Node& node : std::span(nodes).subspan(first_node)) {
    node.for_each_view([&](View& view) { view.buffer = view.buffer == from ? to : view.buffer; });
  }
}

Uses::Uses(const Graph& graph)
    : readers(graph.buffers.size()),
      writers(graph.buffers.size()),
      is_returned(graph.buffers.size()) {
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Node& node = graph.nodes[position];
    for (const View& view : node.inputs) {
      if (view) {
        readers[view.buffer].push_back(position);
        is_returned[view.buffer] = is_returned[view.buffer] || node.is<Return>();
      }
    }
    for (const View& view : node.outputs) {
      if (view) {
        writers[view.buffer].push_back(position);
      }
    }
  }
}

bool Uses::is_written_between(const View& view, int first, int last) const {
  return view && std::ranges::any_of(writers[view.buffer],
                                     [&](int writer) { return first < writer && writer <= last; });
}

}  // namespace millrace::compile
