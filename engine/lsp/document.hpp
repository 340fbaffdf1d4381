// One version of a file, with the positions that an editor knows it by. It never changes, so
// threads can share one.
#pragma once

#include <compare>
#include <filesystem>
#include <string>
#include <vector>

#include "lsp/outline.hpp"
#include "syntax/source.hpp"

namespace regraft::impl::lsp {

/// Counted from 0, and within a line in units of UTF-16.
struct Position {
  std::size_t line = 0, character = 0;
  friend auto operator<=>(const Position&, const Position&) = default;
};

struct Range {
  Position start, end;
};

/// In units of UTF-16.
std::size_t width(Where text);

class Document {
 public:
  /// `uri` is the editor's name for a file that it has open, and is empty for one on disk.
  Document(std::filesystem::path path, std::string bytes, std::string uri = {});
  Document(const Document&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::string uri() const;
  bool is_open() const { return !uri_.empty(); }
  bool is_graph() const { return path_.extension() == ".graph"; }
  /// With "\n" line ends and no byte order mark.
  Where text() const { return text_; }
  /// Empty for a graph.
  const Outline& outline() const { return outline_; }
  /// The last that starts at or before the place, or null.
  const Statement* statement_at(const char* place) const;

  /// A position past the end of a line, or of the file, stands for that end.
  const char* place(Position position) const;
  Range range(Where where) const;
  /// The text that a diagnostic about this file points at.
  Where subject(const Diagnostic& diagnostic) const;
  /// The line that holds the place, without its end.
  Where line_at(const char* place) const { return line(position(place).line); }
  /// `text` with this file's line ends and byte order mark.
  std::string saved_like(std::string_view text) const { return sources_.saved_like(text_, text); }

 private:
  Position position(const char* place) const;
  Where line(std::size_t number) const;

  std::filesystem::path path_;
  std::string uri_;
  Sources sources_;
  /// The units that an editor which passes the byte order mark on counts before the text.
  std::size_t lead_;
  Where text_;
  std::vector<const char*> line_starts_;
  Outline outline_;
};

struct Location {
  const Document* document = nullptr;
  Where where;
};

}  // namespace regraft::impl::lsp
