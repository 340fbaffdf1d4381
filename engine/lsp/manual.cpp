// A name's help is the row of a table that lists it in the first column, or else the first
// paragraph that spells it as code.
#include "lsp/manual.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl::lsp {
namespace {

using View = std::string_view;

constexpr View kRulesPage =
#include "rules.md.inc"
    ;
constexpr View kGraphsPage =
#include "graphs.md.inc"
    ;

/// A row of a table, or a paragraph, which has no heads.
struct Passage {
  std::vector<std::string> heads;
  std::string text;
  std::vector<std::string> mentions = {};
};

std::vector<std::string> code_in(View text) {
  std::vector<std::string> spans;
  bool inside = false;
  for (const char letter : text) {
    if (letter == '`') inside = !inside;
    if (letter == '`' && inside) spans.emplace_back();
    if (inside && letter != '`' && letter != '\\') spans.back() += letter;
  }
  return spans;
}

/// Links lead nowhere in an editor, so only their words stay.
std::string without_links(std::string text) {
  for (std::size_t end = 0; (end = text.find("](", end)) != View::npos;) {
    text.erase(end, text.find(')', end) + 1 - end);
    text.erase(text.rfind('[', end - 1), 1);
  }
  return text;
}

std::vector<Passage> passages_of(View page) {
  std::vector<Passage> passages(1);
  bool in_example = false;
  for (const View raw : split_lines(page)) {
    const View line = trimmed(raw);
    const bool fence = line.starts_with("```");
    in_example = in_example != fence;
    const bool prose = !fence && !in_example && !line.empty() && line[0] != '#';
    if (!prose || line[0] == '|' || line.starts_with("- ")) passages.emplace_back();
    if (!prose) continue;
    Passage& passage = passages.back();
    if (line[0] != '|') {
      passage.text += concat(line.substr(line.starts_with("- ") ? 2 : 0), " ");
    } else if (const std::size_t bar = line.find(" | "); bar != View::npos) {
      passage.heads = code_in(line.substr(0, bar));
      passage.text = line.substr(bar + 2, line.size() - bar - 3);
    }
  }
  for (Passage& passage : passages) {
    passage.text = without_links(std::string(trimmed(passage.text)));
    passage.mentions = code_in(passage.text);
  }
  return passages;
}

const std::vector<Passage>& page(bool of_dialects) {
  static const std::vector<Passage> rules = passages_of(kRulesPage);
  static const std::vector<Passage> graphs =
      passages_of(kGraphsPage.substr(kGraphsPage.find("## Dialect files")));
  return of_dialects ? graphs : rules;
}

std::vector<std::string> forms(const std::vector<std::string>& spans, const auto& names_it) {
  std::vector<std::string> found;
  std::ranges::copy_if(spans, std::back_inserter(found), names_it);
  return found;
}

std::optional<Help> in_rows(const auto& passages, const auto& names_it) {
  for (const Passage& row : passages) {
    const std::vector<std::string> own = forms(row.heads, names_it);
    if (own.empty()) continue;
    // The text of a shared row speaks of its heads in turn.
    const auto as_code = [](const std::string& head) { return concat("`", head, "`"); };
    const bool shared = own.size() < row.heads.size();
    return Help{join(own, "\n"), (shared ? join(row.heads, ", ", as_code) + ": " : "") + row.text};
  }
  return std::nullopt;
}

std::optional<Help> in_paragraphs(const std::vector<Passage>& passages, const auto& names_it,
                                  bool or_rows = false) {
  for (const Passage& paragraph : passages) {
    const std::vector<std::string> own = forms(paragraph.mentions, names_it);
    if ((or_rows || paragraph.heads.empty()) && !own.empty()) return Help{own[0], paragraph.text};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Help> function_help(View name) {
  const auto names_it = [start = concat(name, "(")](View span) { return span.starts_with(start); };
  // The functions come after the patterns, of which some have the same name.
  auto help = in_rows(page(false) | std::views::reverse, names_it);
  if (!help) help = in_paragraphs(page(false), names_it);
  return help ? help : in_paragraphs(page(false), names_it, true);
}

std::optional<Help> keyword_help(View word, bool in_dialect) {
  const auto names_it = [&](View span) {
    return span.substr(0, span.find_first_of(in_dialect ? " (" : " ")) == word;
  };
  auto help = in_rows(page(in_dialect), names_it);
  return help ? help : in_paragraphs(page(in_dialect), names_it);
}

std::optional<Help> statement_help(View word) {
  const auto with_its_parts = [start = concat(word, " ")](View span) {
    return span.starts_with(start);
  };
  auto help = in_paragraphs(page(false), with_its_parts);
  return help ? help : in_paragraphs(page(false), [word](View span) { return span == word; });
}

}  // namespace regraft::impl::lsp
