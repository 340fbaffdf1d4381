// Times MLIR on a graph and on PDL patterns that it loads at run time. Usage: driver GRAPH PATTERNS
#include <chrono>
#include <cstdio>
#include <string>

#include "llvm/Support/MemoryBuffer.h"
#include "mlir/Dialect/PDL/IR/PDL.h"
#include "mlir/Dialect/PDLInterp/IR/PDLInterp.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace {

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::size_t count(mlir::ModuleOp module) { return module.getBody()->getOperations().size(); }

}  // namespace

int main(int /*count*/, char** arguments) {
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.allowUnregisteredDialects();
  context.loadDialect<mlir::pdl::PDLDialect, mlir::pdl_interp::PDLInterpDialect>();
  auto rules = mlir::parseSourceFile<mlir::ModuleOp>(arguments[2], &context);
  const auto text = llvm::MemoryBuffer::getFile(arguments[1]);
  if (!rules || !text) return 1;
  const mlir::FrozenRewritePatternSet patterns(
      mlir::RewritePatternSet(mlir::PDLPatternModule(std::move(rules))));

  mlir::OwningOpRef<mlir::ModuleOp> graph;
  const double parse = seconds(
      [&] { graph = mlir::parseSourceString<mlir::ModuleOp>((*text)->getBuffer(), &context); });
  if (!graph) return 1;
  const std::size_t before = count(*graph);

  mlir::GreedyRewriteConfig config;
  config.useTopDownTraversal = true;
  config.enableRegionSimplification = mlir::GreedySimplifyRegionLevel::Disabled;
  const double rewrite =
      seconds([&] { (void)mlir::applyPatternsAndFoldGreedily(*graph, patterns, config); });

  std::string printed;
  llvm::raw_string_ostream stream(printed);
  const double print =
      seconds([&] { graph->print(stream, mlir::OpPrintingFlags().assumeVerified()); });

  // The three rules remove four nodes between them.
  std::printf(R"({"parse_seconds": %g, "rewrite_seconds": %g, "print_seconds": %g, "fired": %zu})",
              parse, rewrite, print, (before - count(*graph)) / 4 * 3);
}
