// What a backend needs and Python cannot give it: a current device, pinned memory, and moving a tensor in place.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_set>

namespace {
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kDeviceCount = 2;
thread_local DeviceIndex current_index = 0;

Device cuda_or_current(int index) { return Device(c10::kCUDA, index < 0 ? current_index : index); }
Device cuda_or_host(int index) { return index < 0 ? Device(c10::kCPU) : Device(c10::kCUDA, index); }

// Every kernel has finished when it returns, so streams and events have nothing to wait for.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return cuda_or_current(-1); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = cuda_or_current(device.index()).index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, cuda_or_current(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Ordinary memory whose addresses are remembered, so that `is_pinned` tells the truth.
struct PinnedAllocator final : c10::Allocator {
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;  // Never freed: tensors may outlive static objects.
    return *allocator;
  }
  static void release(void* address) {
    std::lock_guard<std::mutex> held(instance().mutex);
    instance().addresses.erase(address);
    c10::free_cpu(address);
  }
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> held(mutex);
    void* address = c10::alloc_cpu(size);
    addresses.insert(address);
    return {address, address, &release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool owns(const void* address) {
    std::lock_guard<std::mutex> held(mutex);
    return addresses.count(address) > 0;
  }
  std::mutex mutex;
  std::unordered_set<const void*> addresses;
};

struct DeviceGenerator final : at::CPUGeneratorImpl {
  explicit DeviceGenerator(int index) { device_ = cuda_or_current(index); }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::instance().owns(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<DeviceGenerator>(index); }
};

struct TensorWithOpenDevice : c10::TensorImpl {
  using c10::TensorImpl::device_opt_;
};
}  // namespace

extern "C" {
void install() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new DeviceGuard);
  // Importing torch has already cached hooks that say "no CUDA", so ours are built over them.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

int current_device() { return current_index; }
void set_device(int index) { current_index = index; }
void mark_as_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }

void label_storage(c10::StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(cuda_or_host(index));
}

void label_tensor(c10::TensorImpl* tensor, int index) {
  tensor->_change_backend_component_keys(cuda_or_host(index));
  tensor->*(&TensorWithOpenDevice::device_opt_) = cuda_or_host(index);
  if (tensor->has_storage()) label_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), index);
}
}
