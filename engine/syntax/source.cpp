#include "syntax/source.hpp"

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <cerrno>
#include <fstream>
#include <functional>
#include <iterator>
#include <system_error>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

namespace utf = boost::locale::utf;

constexpr std::size_t kLargestFile = std::size_t{1} << 30;
constexpr std::string_view kTooLarge = "it is larger than 1 GiB";
constexpr std::string_view kMark = "\xef\xbb\xbf";
constexpr utf::code_point kReplacement = 0xfffd;

bool invalid(utf::code_point point) { return point == utf::illegal || point == utf::incomplete; }

std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::u16string units;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const auto high = static_cast<unsigned char>(bytes[big_endian ? i : i + 1]);
    const auto low = static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
    units += static_cast<char16_t>((high * 256) + low);
  }
  std::string text;
  for (auto unit = units.begin(); unit != units.end();) {
    const auto point = utf::utf_traits<char16_t>::decode(unit, units.end());
    utf::utf_traits<char>::encode(invalid(point) ? kReplacement : point, std::back_inserter(text));
  }
  return text;
}

std::string to_utf8(std::string bytes) {
  if (bytes.starts_with("\xff\xfe")) return from_utf16(bytes, false);
  if (bytes.starts_with("\xfe\xff")) return from_utf16(bytes, true);
  if (is_utf8(bytes)) return bytes;
  std::string text;
  for (const char byte : bytes) {
    utf::utf_traits<char>::encode(static_cast<unsigned char>(byte), std::back_inserter(text));
  }
  return text;
}

void unify_line_ends(std::string& text) {
  std::size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (std::size_t i = kept; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
}

std::size_t characters(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(text, utf::utf_traits<char>::is_lead));
}

Error unreadable(std::string name, std::string_view cause) {
  return Error({.message = concat("cannot read the file: ", cause), .file = std::move(name)});
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  for (const auto* byte = bytes.begin(); byte != bytes.end();) {
    if (invalid(utf::utf_traits<char>::decode(byte, bytes.end()))) return false;
  }
  return true;
}

std::string_view Sources::add(std::string name, std::string bytes, std::size_t first_line) {
  std::string text = to_utf8(std::move(bytes));
  const bool marked = text.starts_with(kMark);
  const bool crlf = Where(text).substr(0, text.find('\n')).ends_with('\r');
  while (text.starts_with(kMark)) text.erase(0, kMark.size());
  unify_line_ends(text);
  files_.push_back({std::move(name), std::move(text), first_line, marked, crlf});
  return files_.back().text;
}

std::string_view Sources::read(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) throw unreadable(path, "it is a folder");
  const auto size = std::filesystem::file_size(path, ignored);
  if (!ignored && size > kLargestFile) throw unreadable(path, kTooLarge);
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw unreadable(path, std::generic_category().message(errno));
  return read(path, stream);
}

std::string_view Sources::read(std::string name, std::istream& stream) {
  std::string bytes;
  std::array<char, std::size_t{1} << 16> chunk{};
  while (stream.read(chunk.data(), chunk.size()).gcount() > 0) {
    bytes.append(chunk.data(), static_cast<std::size_t>(stream.gcount()));
    if (bytes.size() > kLargestFile) throw unreadable(std::move(name), kTooLarge);
  }
  if (stream.bad()) throw unreadable(std::move(name), std::generic_category().message(errno));
  return add(std::move(name), std::move(bytes));
}

std::string Sources::contents() const {
  return join(files_, "",
              [](const File& f) { return concat(f.name, " ", f.text.size(), "\n", f.text); });
}

Diagnostic Sources::diagnose(const Fault& fault, Severity severity) const {
  Diagnostic diagnostic{.message = fault.what(), .hint = fault.hint, .severity = severity};
  const File* file = file_of(fault.where);
  if (file == nullptr) return diagnostic;
  const std::string_view text = file->text;
  const auto offset = static_cast<std::size_t>(fault.where.data() - text.data());
  const std::string_view before = text.substr(0, offset);
  const std::size_t start = before.rfind('\n') + 1;  // wraps to 0 on the first line
  diagnostic.file = file->name;
  diagnostic.line = static_cast<std::size_t>(std::ranges::count(before, '\n')) + file->first_line;
  diagnostic.column = characters(before.substr(start)) + 1;
  diagnostic.length = characters(fault.where.substr(0, fault.where.find('\n')));
  diagnostic.line_text = text.substr(start, text.find('\n', offset) - start);
  return diagnostic;
}

std::string Sources::location(Where where) const {
  const Diagnostic found = diagnose({where, ""});
  return concat(found.file, ":", found.line);
}

std::string Sources::saved_like(Where original, std::string_view text) const {
  const File& file = *file_of(original);
  std::string bytes(file.marked ? kMark : "");
  for (const char byte : text) {
    if (byte == '\n' && file.crlf) bytes += '\r';
    bytes += byte;
  }
  return bytes;
}

const Sources::File* Sources::file_of(Where where) const {
  const auto file = std::ranges::find_if(files_, [place = where.data()](const File& f) {
    return !std::less<>()(place, f.text.data()) && !std::less<>()(&f.text[f.text.size()], place);
  });
  return file == files_.end() ? nullptr : &*file;
}

}  // namespace regraft::impl
