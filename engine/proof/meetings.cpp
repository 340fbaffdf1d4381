#include "proof/meetings.hpp"

namespace regraft::impl::proof {

void Meetings::send(std::size_t from, std::size_t to, Message message) {
  Channel& channel = channels_[{from, to}];
  if (std::exchange(channel.taken, false)) return;
  if (!channel.offered) {
    channel.offered = std::move(message);
    ++moves_;
  }
  throw Waiting{concat("for stage ", to, " to receive")};
}

Meetings::Message Meetings::receive(std::size_t from, std::size_t to) {
  Channel& channel = channels_[{from, to}];
  if (!channel.offered) throw Waiting{concat("for stage ", from, " to send")};
  channel.taken = true;
  ++moves_;
  return *std::exchange(channel.offered, std::nullopt);
}

std::vector<Meetings::Message> Meetings::convene(std::size_t stage, std::size_t number,
                                                 const Message& message) {
  std::map<std::size_t, Message>& present = collectives_[number];
  if (present.try_emplace(stage, message).second) ++moves_;
  if (present.size() < stages_) throw Waiting{"for the other stages to join a collective"};
  std::vector<Message> all;
  all.reserve(stages_);
  for (const auto& [from, brought] : present) all.push_back(brought);
  return all;
}

}  // namespace regraft::impl::proof
