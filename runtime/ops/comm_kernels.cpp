// The kernels of the comm dialect. Each finds its arguments in the order of its declaration.
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>

#include "comm/offload.hpp"
#include "comm/route.hpp"
#include "ops/kernel.hpp"

namespace regraft::impl::runtime {
namespace {

using c10::IValue;

Transport& group(Context& context, const IValue& name) {
  return context.comm.group(name.toStringRef());
}

Transport& group(Context& context, const IValue& name, const IValue& world) {
  return context.comm.group(name.toStringRef(), world.toInt());
}

bool is_mean(const IValue& reduce) {
  const std::string& name = reduce.toStringRef();
  TORCH_CHECK(name == "sum" || name == "mean", "a reduction is sum or mean, not ", name);
  return name == "mean";
}

/// The items of a list, or else the value alone.
template <class T>
std::vector<T> items(const IValue& value) {
  std::vector<T> all;
  for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value))
    all.push_back(item.to<T>());
  return all;
}

/// A list's tensors are promised to be copied, and one alone would be sent from where it is.
Tensors sent_tensors(const IValue& value) {
  Tensors tensors = items<at::Tensor>(value);
  if (value.isList() && tensors.size() == 1) tensors[0] = tensors[0].clone();
  return tensors;
}

void prepare(Context& c, Stack& s, Transfer transfer) {
  s.assign(transfer.results.begin(), transfer.results.end());
  c.prepared = std::move(transfer);
}

void all_gather(Context& c, Stack& s) {
  prepare(c, s,
          c.collectives.all_gather(group(c, s[4], s[1]), sent_tensors(s[0]),
                                   items<std::int64_t>(s[2]), s[3].toOptional<at::ScalarType>()));
}

void all_gather_once(Context& c, Stack& s) {
  const std::string name = s[1].toStringRef();
  if (const auto kept = c.comm.gathered.find(name); kept != c.comm.gathered.end()) {
    prepare(c, s, {{kept->second}});
    return;
  }
  s.erase(s.begin() + 1);
  all_gather(c, s);
  c.comm.gathered[name] = s[0].toTensor();
}

void reduce_scatter(Context& c, Stack& s) {
  prepare(c, s,
          c.collectives.reduce_scatter(group(c, s[4], s[1]), sent_tensors(s[0]), is_mean(s[2]),
                                       s[3].toOptional<at::ScalarType>()));
}

void all_reduce(Context& c, Stack& s) {
  prepare(c, s, c.collectives.all_reduce(group(c, s[2]), items<at::Tensor>(s[0]), is_mean(s[1])));
}

void all_to_all(Context& c, Stack& s) {
  Transport& peers = group(c, s[5], s[1]);
  prepare(c, s,
          s[2].isNone() ? c.collectives.all_to_all(peers, s[0].toTensor())
                        : c.collectives.all_to_all(peers, s[0].toTensor(), s[2].toTensor(),
                                                   s[3].toInt(), s[4].toBool()));
}

/// A bad route is this rank's own failure, after which the exchanges still take place.
void arrivals(Context& c, Stack& s) {
  const Transport& peers = group(c, s[3], s[2]);
  const at::Tensor table = s[0].toTensor().cpu();
  const Route route(table, peers.size(), peers.rank());
  const at::Tensor mine = table[peers.rank()].to(at::kLong).contiguous();
  const c10::ArrayRef ends(mine.const_data_ptr<std::int64_t>(), mine.numel());
  const std::int64_t rows = s[1].toInt();
  TORCH_CHECK(std::ranges::is_sorted(ends) && ends.front() >= 0 && ends.back() <= rows,
              "the ends of the experts' groups must rise from 0 to at most ", rows, ", unlike ",
              ends);
  const Route::Rows own = route.own_ends();
  s = {at::tensor(own, at::kLong).to(s[0].toTensor().options()), own.back() + rows - ends.back()};
}

void copy(Context& c, Stack& s) {
  c.collectives.spares().drop();
  prepare(c, s, Collectives::copy(s[0].toTensor(), s[1].toDevice(), c.on_gpu_streams));
}

void offload_tensor(Context& c, Stack& s) {
  prepare(c, s, offload(s[0].toTensor(), s[1].toStringRef()));
}

void fetch_tensor(Context& c, Stack& s) {
  c.collectives.spares().drop();
  prepare(c, s, fetch(s[0].toTensor()));
}

/// The stream program has waited by now.
void wait(Context& /*context*/, Stack& /*stack*/) {}

/// A release is its buffer's last use, and the executor drops every value at its last use.
void release(Context& c, Stack& s) {
  c.collectives.spares().offer(s[0].toTensor());
  s.clear();
}

void defer(Context& c, Stack& s) {
  c.collectives.spares().drop();
  at::Tensor& sum = c.comm.deferred[s[1].toStringRef()];
  sum = sum.defined() ? sum.add_(s[0].toTensor())
                      : s[0].toTensor().clone(at::MemoryFormat::Contiguous);
  s = {sum.new_zeros({}).expand(items<std::int64_t>(s[2]))};
}

void add_deferred(Context& c, Stack& s) {
  c.collectives.spares().drop();
  const auto sum = c.comm.deferred.extract(s[1].toStringRef());
  s = {sum ? sum.mapped().add_(s[0].toTensor())
           : s[0].toTensor().clone(at::MemoryFormat::Contiguous)};
}

struct Entry {
  std::string_view name;
  void (*run)(Context&, Stack&);
};

constexpr std::array kEntries = std::to_array<Entry>({
    {"comm.all_gather", all_gather},
    {"comm.all_gather_many", all_gather},
    {"comm.all_gather_once", all_gather_once},
    {"comm.reduce_scatter", reduce_scatter},
    {"comm.reduce_scatter_many", reduce_scatter},
    {"comm.all_reduce", all_reduce},
    {"comm.all_reduce_many", all_reduce},
    {"comm.all_to_all", all_to_all},
    {"comm.arrivals", arrivals},
    {"comm.copy", copy},
    {"comm.offload", offload_tensor},
    {"comm.fetch", fetch_tensor},
    {"comm.wait", wait},
    {"comm.release", release},
    {"comm.defer", defer},
    {"comm.add_deferred", add_deferred},
});

}  // namespace

Kernel comm_kernel(std::string_view op) {
  const auto* entry = std::ranges::find(kEntries, op, &Entry::name);
  return entry == kEntries.end() ? Kernel() : entry->run;
}

}  // namespace regraft::impl::runtime
