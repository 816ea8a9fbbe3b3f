// Lets a CPU build of PyTorch compute in memory from the real CUDA caching allocator.
// Its storages are labelled CPU, but their deleter is libc10_cuda's, as on a real GPU.
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
namespace c10::cuda::_internal { void setHasPrimaryContext(bool (*)(c10::DeviceIndex)); }
namespace c10::cuda::detail { void init_p2p_access_cache(int64_t); }
namespace A = c10::cuda::CUDACachingAllocator;
struct Graft : c10::Allocator {
    c10::DataPtr allocate(size_t n) override {
        auto block = A::get()->allocate(n);
        block.unsafe_set_device(c10::Device(c10::kCPU));
        return block;
    }
    void copy_data(void *to, const void *from, size_t n) const override { default_copy_data(to, from, n); }
};
extern "C" void *cuda_allocator() {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    c10::cuda::detail::init_p2p_access_cache(1);
    A::get()->init(1);
    return static_cast<c10::Allocator *>(A::get());
}
extern "C" void graft() { c10::SetCPUAllocator(new Graft, 200); }
extern "C" long stat_bytes(int reserved) { auto s = A::get()->getDeviceStats(0); return (reserved ? s.reserved_bytes : s.allocated_bytes)[0].current; }
// For benchmarks/tensors.py. The history is what torch.cuda.memory._record_memory_history turns on.
extern "C" void churn(long count, long bytes, int has_history) {
    auto no_stack = [] { return std::make_shared<c10::GatheredContext>(); };
    if (has_history) A::recordHistory(true, no_stack, 100000, c10::CachingDeviceAllocator::RecordContext::ALL, false, {});
    while (count--) A::get()->allocate(bytes);
}
