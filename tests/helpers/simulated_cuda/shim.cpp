// Registers CUDA devices with a CPU-only torch. It must be loaded before torch._C.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>

using namespace c10;

static int device_count = 1;
static thread_local DeviceIndex current = 0;

// Streams exist only in Python, so autograd believes that everything runs on a device's default stream.
struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device getDevice() const override { return Device(DeviceType::CUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

static std::mutex pinned_lock;
static auto& pinned = *new std::map<const char*, size_t>;  // never destroyed: tensors die after static objects

extern "C" void pin(const char* start, size_t size) {
  std::lock_guard<std::mutex> held(pinned_lock);
  pinned[start] = size;
}

extern "C" void unpin(const char* start) {
  std::lock_guard<std::mutex> held(pinned_lock);
  pinned.erase(start);
}

extern "C" size_t pinned_bytes() {
  std::lock_guard<std::mutex> held(pinned_lock);
  size_t total = 0;
  for (auto& range : pinned) total += range.second;
  return total;
}

// Like torch's, it rounds sizes up to a power of two.
struct PinnedAllocator : Allocator {
  static void release(void* start) {
    unpin(static_cast<char*>(start));
    free(start);
  }
  DataPtr allocate(size_t wanted) override {
    size_t size = 64;
    while (size < wanted) size *= 2;
    void* start = aligned_alloc(64, size);
    pin(static_cast<char*>(start), size);
    return {start, start, &release, Device(DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard<std::mutex> held(pinned_lock);
    auto after = pinned.upper_bound(static_cast<const char*>(address));
    if (after == pinned.begin()) return false;
    --after;
    return address < after->first + after->second;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

extern "C" void set_device_count(int count) { device_count = count; }
extern "C" int get_device() { return current; }
extern "C" void set_device(int index) { current = index; }

extern "C" void label_storage(StorageImpl* storage, int index) {
  Device device = index < 0 ? Device(DeviceType::CPU) : Device(DeviceType::CUDA, index);
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

// Make a fresh CPU tensor one of this device.
extern "C" void label_tensor(TensorImpl* tensor, int index) {
  Storage storage = tensor->storage();
  label_storage(storage.unsafeGetStorageImpl(), index);
  tensor->_change_backend_component_keys(Device(DeviceType::CUDA, index));
  tensor->set_storage_keep_dtype(storage);
}

// Make `view` a CPU tensor over the same memory, which it does not keep alive.
extern "C" void view_on_host(TensorImpl* view, TensorImpl* tensor) {
  const Storage& storage = tensor->storage();
  DataPtr memory(const_cast<void*>(storage.data()), Device(DeviceType::CPU));
  view->set_storage_keep_dtype(Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory)));
  view->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
}
