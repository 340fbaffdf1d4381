// Where the programs of a pipeline's stages wait for each other.
//
// Neither end of a message goes on before the other has come to it. No transport is stricter, so
// stages that finish here cannot deadlock.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "proof/suspects.hpp"

namespace regraft::impl::proof {

/// The stage must wait. It tries the same node again later.
struct Waiting {
  std::string reason;
};

class Meetings {
 public:
  struct Message {
    Traced value;
    /// The element type, or the group, on which all sides must agree.
    Term envelope;
  };

  explicit Meetings(std::size_t stages = 1) : stages_(stages) {}

  void send(std::size_t from, std::size_t to, Message message);
  Message receive(std::size_t from, std::size_t to);
  /// What all stages bring to their collective of that number.
  std::vector<Message> convene(std::size_t stage, std::size_t number, const Message& message);

  /// It grows whenever a stage brings something that another may wait for.
  std::size_t moves() const { return moves_; }

 private:
  struct Channel {
    std::optional<Message> offered;
    bool taken = false;
  };

  std::size_t stages_;
  std::map<std::pair<std::size_t, std::size_t>, Channel> channels_;
  std::map<std::size_t, std::map<std::size_t, Message>> collectives_;
  std::size_t moves_ = 0;
};

}  // namespace regraft::impl::proof
