// A PyTorch device for tests. Its memory is apart from the process's own, has a cap, and counts
// what is copied to the host. The CPU does its arithmetic, on that memory.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <unordered_map>

extern "C" {
std::atomic<int64_t> capacity{1 << 30}, allocated{0}, sent_to_host{0}, busy_nanoseconds{0};
std::atomic<int64_t> has_failed{0};
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

struct Block {
  void* start;
  size_t size;
};

// Like CUDA's in PyTorch, it keeps freed blocks for the next request of their size.
std::mutex freed_mutex;
auto& freed = *new std::unordered_multimap<size_t, void*>;

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + int64_t(size) <= capacity, "out of memory");
    allocated += size;
    std::lock_guard lock(freed_mutex);
    auto kept = freed.extract(size);
    // Linux counts shared memory apart from a process's anonymous memory.
    int access = PROT_READ | PROT_WRITE, kind = MAP_SHARED | MAP_ANONYMOUS;
    void* start = kept ? kept.mapped() : mmap(nullptr, size + 1, access, kind, -1, 0);
    return {start, new Block{start, size}, &release, kDevice};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(freed_mutex);
    freed.emplace(block->size, block->start);
    allocated -= block->size;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    TORCH_CHECK(!has_failed, "device-side assert triggered");
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

const bool is_registered = [] {
  c10::SetAllocator(kType, &allocator);
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

// The same memory, as the CPU's kernels take it.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       at::TensorOptions(tensor.dtype()));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  TORCH_CHECK(!has_failed, "device-side assert triggered");
  if (to.is_cpu()) sent_to_host += from.nbytes();
  auto began = std::chrono::steady_clock::now();
  on_host(to).copy_(on_host(from));
  if (!to.is_cpu() && !from.is_cpu())
    busy_nanoseconds += (std::chrono::steady_clock::now() - began).count();
  return to;
}

at::Tensor& set_view(at::Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
                     at::IntArrayRef stride) {
  auto* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  stride.data() ? tensor->set_sizes_and_strides(size, stride) : tensor->set_sizes_contiguous(size);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage) {
  int64_t length = storage.nbytes() / self.itemsize();
  return set_view(self, storage, 0, {length}, {1});
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto began = std::chrono::steady_clock::now();
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases;
  auto lend = [&](const at::Tensor& own) { return aliases.emplace_back(on_host(own), own).first; };
  for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it) {
    if (it->isTensor()) {
      *it = lend(it->toTensor());
    } else if (it->isTensorList()) {
      c10::List<at::Tensor> lent;
      for (const at::Tensor& each : it->toTensorVector()) lent.push_back(lend(each));
      *it = lent;
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto it = stack->end() - op.schema().returns().size(); it != stack->end(); ++it) {
    if (!it->isTensor()) continue;
    at::Tensor result = it->toTensor(), own;
    for (auto& [lent, original] : aliases)
      if (lent.is_same(result)) own = original;
    *it = own.defined() ? own : result.to(kDevice);
  }
  busy_nanoseconds += (std::chrono::steady_clock::now() - began).count();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>());
}
