#include "executor/write_watch.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/MapAllocator.h>

#include <atomic>
#include <boost/container_hash/hash.hpp>
#include <mutex>
#include <string_view>
#include <unordered_map>

namespace regraft::impl::runtime {
namespace {

constexpr std::size_t kSamples = 8, kSampleBytes = 8;

#if __has_include(<c10/core/StorageMaterializer.h>)
constexpr bool kHasHooks = true;
bool has_hook(const c10::StorageImpl& storage) { return storage.has_materializer(); }
void clear_hook(c10::StorageImpl& storage) { storage.clear_materializer(); }
void set_hook(c10::StorageImpl& storage, c10::MaterializeFn hook) {
  storage.set_materializer(hook);
}
#else
constexpr bool kHasHooks = false;
bool has_hook(const c10::StorageImpl& /*storage*/) { return true; }
void clear_hook(c10::StorageImpl& /*storage*/) {}
void set_hook(c10::StorageImpl& /*storage*/, void (* /*hook*/)(c10::StorageImpl*)) {}
#endif

/// Whether a write may pass the hook: the memory has been lent to NumPy, which pins it, or is
/// borrowed from another library, or is shared between processes.
bool is_exposed(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr kOfBorrowed =
      c10::InefficientStdFunctionContext::makeDataPtr(nullptr, nullptr, c10::kCPU).get_deleter();
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const c10::DataPtr& data = storage.data_ptr();
  if (!kHasHooks || data.get_deleter() == kOfBorrowed) return true;
  if (!tensor.is_cpu()) return false;
  if (data.get_context() == data.get())
    return storage.allocator() != nullptr && !storage.resizable();
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  return mapping != nullptr &&
         (mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) != 0;
}

std::size_t digest_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.numel() == 0) return 0;
  const std::string_view bytes(
      static_cast<const char*>(tensor.const_data_ptr()),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
  if (is_exposed(tensor) || bytes.size() <= kSamples * kSampleBytes)
    return boost::hash_value(bytes);
  const std::size_t step = (bytes.size() - kSampleBytes) / (kSamples - 1);
  std::size_t digest = 0;
  for (std::size_t i = 0; i < kSamples; ++i)
    boost::hash_combine(digest, bytes.substr(i * step, kSampleBytes));
  return digest;
}

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

/// A storage has room for one hook, which is a plain function. So its watchers share a wire, which
/// the hook finds in a table. The weak reference keeps another storage from taking the address.
class WriteWatch::Tripwire {
 public:
  explicit Tripwire(const c10::intrusive_ptr<c10::StorageImpl>& storage) : storage_(storage) {}

  ~Tripwire() {
    const auto storage = storage_.lock();
    const std::scoped_lock alone(table().mutex);
    const auto found = table().wires.find(storage_._unsafe_get_target());
    if (found == table().wires.end() || !found->second.expired()) return;
    table().wires.erase(found);
    if (storage) clear_hook(*storage);
  }

  static std::shared_ptr<Tripwire> across(const c10::intrusive_ptr<c10::StorageImpl>& storage) {
    std::shared_ptr<Tripwire> wire;
    const std::scoped_lock alone(table().mutex);
    if (const auto found = table().wires.find(storage.get()); found != table().wires.end())
      wire = found->second.lock();
    if (wire && has_hook(*storage)) return wire;
    if (wire) wire->tripped_ = true;
    storage->mutable_data();  // lets any other hook, such as a lazy clone's, have its turn
    set_hook(*storage, trip);
    auto made = std::make_shared<Tripwire>(storage);
    table().wires[storage.get()] = made;
    return made;
  }

  bool is_tripped() const { return tripped_; }

 private:
  struct Table {
    std::recursive_mutex mutex;
    std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Tripwire>> wires;
  };

  /// It is never destroyed, as tensors may be written while the process exits.
  static Table& table() {
    static auto* const kept = new Table;
    return *kept;
  }

  static void trip(c10::StorageImpl* storage) {
    std::shared_ptr<Tripwire> wire;
    const std::scoped_lock alone(table().mutex);
    if (const auto entry = table().wires.extract(storage)) wire = entry.mapped().lock();
    if (wire) wire->tripped_ = true;
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::atomic<bool> tripped_ = false;
};

WriteWatch::WriteWatch(const at::Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      data_(tensor.const_data_ptr()),
      dtype_(tensor.scalar_type()),
      sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      version_(version_of(tensor)),
      digest_(digest_of(tensor)) {}

void WriteWatch::arm() {
  if (const auto storage = storage_.lock()) wire_ = Tripwire::across(storage);
}

bool WriteWatch::holds(const at::Tensor& tensor) const {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const bool is_same = storage == storage_._unsafe_get_target() &&
                       tensor.const_data_ptr() == data_ && tensor.scalar_type() == dtype_ &&
                       tensor.sizes().equals(sizes_) && tensor.strides().equals(strides_);
  return is_same && !is_spent() && has_hook(*storage) && version_of(tensor) == version_ &&
         (tensor.is_cpu() ? digest_of(tensor) == digest_ : !is_exposed(tensor));
}

bool WriteWatch::is_spent() const { return !wire_ || wire_->is_tripped() || storage_.expired(); }

}  // namespace regraft::impl::runtime
