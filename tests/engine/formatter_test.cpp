#include "syntax/formatter.hpp"

#include <random>

#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/lexer.hpp"

namespace regraft::impl::testing {

TEST_CASE("fmt sets the spacing and keeps the comments") {
  const auto [given, formatted] = GENERATE(table<std::string, std::string>({
      {"", ""},
      {"\n\n  # only this \t", "# only this\n"},
      {"rule  r :aten.add.Tensor( x,y@aten.neg (z) ,alpha = - 1 )=>x#why",
       "rule r: aten.add.Tensor(x, y @ aten.neg(z), alpha=-1) => x  #why\n"},
      {"use a use \"b #c\"\n\n\n\n\noption n:int=-1 where n<0",
       "use a\nuse \"b #c\"\n\n\noption n: int = -1 where n < 0\n"},
      {"def f(a,b)=a [1 :]+a[:b]+a[b : 1]+[-b,b-1,b*-1]",
       "def f(a, b) = a[1:] + a[:b] + a[b : 1] + [-b, b - 1, b * -1]\n"},
      {"def f(x)=type(x)==ptr<ptr<i32>> and device(x)in[cuda:1]",
       "def f(x) = type(x) == ptr<ptr<i32>> and device(x) in [cuda:1]\n"},
      {"rule r:aten.t ?(x, ..)|aten.cat([x,..rest])=>my.f(x):type(x)",
       "rule r: aten.t?(x, ..) | aten.cat([x, ..rest]) => my.f(x) : type(x)\n"},
      {"tag t :\"a\"|\"b\" def k=f(x) .dim+x.dim def g(a,b = 1)\nlet c=a\n=>c",
       "tag t: \"a\" | \"b\"\ndef k = f(x).dim + x.dim\ndef g(a, b=1)\n  let c = a\n  => c\n"},
      {"rule r once:x\noffer 1 for(2)\n=>erase x if(a){erase x}else if b{\nerase x\n}",
       "rule r once: x\n  offer 1 for (2)\n  => erase x\n     if (a) { erase x } else if b {\n     "
       "  erase x\n     }\n"},
      {"type pair < A,B > literal K=a,npu:N", "type pair<A, B>\nliteral K = a, npu:N\n"},
      {"op a.b(Tensor (a !) x,int [ ] ? n = none,*,pair <i32,i32> p)->(Tensor,int)is "
       "pure\ngives[type(x),?]",
       "op a.b(Tensor(a!) x, int[]? n=none, *, pair<i32, i32> p) -> (Tensor, int) is pure\n  gives "
       "[type(x), ?]\n"},
      {"rule r once:x\n# first\nwhere a\nand b\n=>let y=f(\nx, # inner\n)move x before(y)\nfor u "
       "in us{\n\terase u\n# last\n}",
       "rule r once: x\n  # first\n  where a\n    and b\n  => let y = f(\n    x,  # inner\n  )\n   "
       "  move x before (y)\n     for u in us {\n       erase u\n     # last\n     }\n"},
  }));
  CHECK(format_rules(given) == formatted);
  CHECK(format_rules(formatted) == formatted);
}

TEST_CASE("fmt refuses a syntax error") {
  CHECK_THROWS_AS(format_rules("rule r: aten.t(x => x"), Fault);
}

TEST_CASE("fmt restores each standard file after its spacing is scrambled") {
  std::mt19937 random(1);
  std::size_t files = 0;
  for (const char* extension : {".rules", ".ops"}) {
    for (const auto& path : files_below(standard_folder(), extension)) {
      if (path.stem() == "signatures") continue;  // which are generated
      Sources sources;
      const Where text = sources.read(path);
      std::string scrambled;
      const char* end = text.data();
      for (const Lexeme& lexeme : lex(text)) {
        scrambled.append(end, lexeme.text.begin())
            .append(random() % 3, random() % 2 == 0 ? ' ' : '\t');
        scrambled += lexeme.text;
        end = lexeme.text.end();
      }
      CAPTURE(path);
      CHECK(format_rules(scrambled) == text);
      ++files;
    }
  }
  CHECK(files > 10);
}

}  // namespace regraft::impl::testing
