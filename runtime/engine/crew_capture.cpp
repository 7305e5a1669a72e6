// The part of a Crew that has its chunks capture their graphs.

#include "runtime/engine/crew.h"

namespace millrace {

const char* Crew::graph_obstacle() const {
  const Setup& setup = blueprint_.setup;
  if (setup.processes() > 1) {
    return "a pipeline across processes is not captured";
  }
  return setup.replicas > 1 ? "a pipeline with replicas is not captured" : nullptr;
}

void Crew::capture_graphs(const JobPtr& job, const Admitted& sample) {
  settle();
  const Setup& setup = blueprint_.setup;
  std::optional<Message> input = sample.input;
  for (int index = 0; index < setup.chunks() && input; ++index) {
    if (index > 0) {
      input->parcel =
          post_.import(input->parcel, chunks_[index - 1]->device(), chunks_[index]->device());
      post_.synchronize();
    }
    input = capture_chunk(index, job, *input,
                          blueprint_.topology.is_last(index) ? sample.target : Message());
  }
}

std::optional<Message> Crew::capture_chunk(int index, const JobPtr& job, const Message& input,
                                           const Message& target) {
  const auto output = std::make_shared<std::optional<Message>>();
  const auto errand = std::make_shared<Job>();
  errand->kind = Job::Kind::drain;
  errand->agenda = std::make_shared<Agenda>(
      Agenda{.portions = {{std::make_shared<Round>(blueprint_.setup.stages())}}});
  // It owns what it uses, since a failure elsewhere ends the wait for it.
  errand->errand = [this, index, job, input, target, output](int stage) {
    if (stage != blueprint_.topology.stage_of(index)) {
      return;
    }
    Stream& stream = workers_[stage].stream();
    open(input.parcel, stream);
    open(target.parcel, stream);
    if (const std::optional<Packed> packed =
            chunks_[index]->capture(*job, input.packed(), target.packed())) {
      output->emplace(Message::of(*packed)).parcel.ready = stream.record();
    }
  };
  submit(errand);
  ledger_.wait_until_idle();
  return *output;
}

}  // namespace millrace
