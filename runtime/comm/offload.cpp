#include "comm/offload.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <future>
#include <system_error>
#include <utility>

#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

/// What an offloaded storage owns.
struct Outside {
  void* bytes;
  std::size_t size;
  c10::Device device;
  at::DataPtr pinned = {};
};

void release(void* context) {
  const std::unique_ptr<Outside> own(static_cast<Outside*>(context));
  if (own->device.is_cpu()) {
    munmap(own->bytes, own->size);
    return;
  }
  // The host's allocator must not hand it out while the GPU has yet to come to its last use.
  at::getHostAllocator(own->device.type())
      ->record_event(own->bytes, own->pinned.get_context(),
                     c10::impl::VirtualGuardImpl(own->device.type()).getStream(own->device));
}

void require(bool success) {
  if (!success) throw std::system_error(errno, std::generic_category());
}

/// On a CPU it is only a range of addresses, until `write_file` puts a file there.
at::Tensor outside_bytes(const at::Tensor& like, std::size_t size) {
  auto own = std::make_unique<Outside>(nullptr, size, like.device());
  if (like.is_cpu()) {
    own->bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(own->bytes != MAP_FAILED);
  } else {
    own->pinned = at::getHostAllocator(like.device().type())->allocate(size);
    own->bytes = own->pinned.get();
  }
  void* const bytes = own->bytes;
  const c10::Storage storage({}, size, at::DataPtr(bytes, own.release(), release, like.device()));
  return like.new_empty({0}, at::kByte).set_(storage);
}

void write_file(const at::Tensor& target, const at::Tensor& source, std::string folder) try {
  if (folder.empty()) folder = std::filesystem::temp_directory_path();
  std::filesystem::create_directories(folder);
  std::string name = folder + "/regraft-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  require(file >= 0);
  const auto closing = c10::make_scope_exit([file] { close(file); });
  require(unlink(name.c_str()) == 0);
  const auto* bytes = source.const_data_ptr<std::uint8_t>();
  for (std::size_t done = 0; done < source.nbytes();) {
    const ssize_t written = write(file, bytes + done, source.nbytes() - done);
    require(written > 0 || errno == EINTR);
    done += std::max<ssize_t>(written, 0);
  }
  require(mmap(target.data_ptr(), target.nbytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               file, 0) != MAP_FAILED);
} catch (const std::system_error& error) {
  throw Error(
      {.message = concat("cannot offload ", size_text(static_cast<std::int64_t>(source.nbytes())),
                         " to ", folder, ": ", error.code().message()),
       .hint = "set offload_dir to a folder with room, or raise memory_budget"});
}

/// A file's pages leave the process as they are read, and the system is then free to drop them.
void read_in_pieces(const at::Tensor& target, const at::Tensor& source) {
  constexpr std::size_t kPiece = std::size_t{4} << 20U;
  const Outside* file = source.storage().data_ptr().cast_context<Outside>(release);
  for (std::size_t done = 0; done < source.nbytes(); done += kPiece) {
    std::memcpy(target.mutable_data_ptr<std::uint8_t>() + done,
                source.const_data_ptr<std::uint8_t>() + done,
                std::min(kPiece, source.nbytes() - done));
    if (file != nullptr) madvise(file->bytes, file->size, MADV_DONTNEED);
  }
}

/// CUDA's copies want to be told which side is the host's.
at::Tensor as_it_lies(const at::Tensor& bytes) {
  return is_offloaded(bytes) ? at::from_blob(bytes.data_ptr(), bytes.sizes(), at::kByte) : bytes;
}

Transfer copy_bytes(const at::Tensor& source, const std::optional<std::string>& folder) {
  if (source.numel() == 0) return {{source.clone()}};
  TORCH_CHECK(source.is_cpu() || folder.value_or("").empty(),
              "a GPU offloads to pinned host memory, so leave out offload_dir");
  const at::Tensor target =
      folder ? outside_bytes(source, source.nbytes()) : source.new_empty(source.sizes());
  return {.results = {target}, .send = [=]() -> Completion {
            if (!source.is_cpu()) {
              as_it_lies(target).copy_(as_it_lies(source), true);
              return [] {};
            }
            const auto copy = [=] {
              folder ? write_file(target, source, *folder) : read_in_pieces(target, source);
            };
            return [end = std::async(std::launch::async, copy).share()] { end.get(); };
          }};
}

at::Tensor bytes_of(const at::Tensor& x, std::int64_t first, std::int64_t count) {
  return x.new_empty({0}, at::kByte).set_(x.storage(), first, {count});
}

/// It copies the range of storage that the elements lie in.
Transfer copy_tensor(const at::Tensor& given, const std::optional<std::string>& folder) {
  const at::Tensor x = given.resolve_conj().resolve_neg();
  std::int64_t span = x.numel() == 0 ? 0 : 1;
  for (std::int64_t d = 0; d < x.dim() && span > 0; ++d) span += (x.size(d) - 1) * x.stride(d);
  const std::int64_t item = x.element_size();
  Transfer transfer =
      copy_bytes(bytes_of(x, span == 0 ? 0 : x.storage_offset() * item, span * item), folder);
  at::Tensor& result = transfer.results[0];
  result = x.new_empty({0}).set_(result.storage(), 0, x.sizes(), x.strides());
  return transfer;
}

}  // namespace

bool is_offloaded(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().get_deleter() == release;
}

Transfer offload(const at::Tensor& x, const std::string& folder) { return copy_tensor(x, folder); }

Transfer fetch(const at::Tensor& x) { return copy_tensor(x, std::nullopt); }

Relocation::Relocation(const Tensors& tensors, const std::optional<std::string>& folder) {
  for (const at::Tensor& tensor : tensors) {
    const auto shares = [&](const Move& move) { return move.tensor.is_alias_of(tensor); };
    if (is_offloaded(tensor) == folder.has_value() || std::ranges::any_of(moves_, shares)) continue;
    const auto size = static_cast<std::int64_t>(tensor.storage().nbytes());
    const Transfer transfer = copy_bytes(bytes_of(tensor, 0, size), folder);
    Move& move =
        moves_.emplace_back(tensor, transfer.results[0],
                            tensor.is_cpu() ? inline_streams() : cuda_streams(tensor.device()));
    move.streams->record(StreamRole::compute);
    move.streams->wait(StreamRole::copy, 0);
    move.streams->launch(StreamRole::copy, "relocation", [&] { move.end = transfer.start(); });
    move.streams->record(StreamRole::copy);
  }
}

Relocation::~Relocation() {
  for (const Move& move : moves_) move.streams->wait(StreamRole::compute, 1);
}

void Relocation::finish() {
  for (; !moves_.empty(); moves_.pop_back()) {
    const Move& move = moves_.back();
    move.streams->wait(StreamRole::compute, 1);
    move.end();
    c10::StorageImpl& own = *move.tensor.storage().unsafeGetStorageImpl();
    c10::StorageImpl& fresh = *move.target.storage().unsafeGetStorageImpl();
    if (own.resizable()) {
      own.set_data_ptr_noswap(fresh.set_data_ptr({}));
      continue;
    }
    // Something else, such as NumPy, may hold its address. So only this tensor leaves it.
    fresh.set_allocator(c10::GetAllocator(move.tensor.device().type()));
    fresh.set_resizable(true);
    move.tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(move.target.storage());
  }
}

}  // namespace regraft::impl::runtime
