// Makes TensorFlow's real BFC allocator, as it does for a GPU, over the stand-in CUDA runtime.
#include "xla/tsl/framework/bfc_allocator.h"

extern "C" int cudaMalloc(void **, size_t);

struct OnDevice : tsl::SubAllocator {
    OnDevice() : SubAllocator({}, {}) {}
    void *Alloc(size_t, size_t bytes, size_t *received) override {
        void *block = nullptr;
        *received = bytes;
        return cudaMalloc(&block, bytes) ? nullptr : block;
    }
    void Free(void *, size_t) override {}
    bool SupportsCoalescing() const override { return false; }
};

extern "C" void reserve_and_use(size_t reserved_bytes, size_t used_bytes) {
    tsl::BFCAllocator::Options options;
    options.allow_growth = false;
    auto *allocator =
        new tsl::BFCAllocator(std::make_unique<OnDevice>(), reserved_bytes, "GPU_0_bfc", options);
    allocator->AllocateRaw(256, used_bytes);
}
