// Holds 48 MiB from C++ new, throws through the tracer's hooks, and waits for its input to end.
#include <cstdio>
#include <memory>
#include <new>
#include <vector>

namespace shop {
struct Widget {
    char bytes[4096] = {1};
};

struct Factory {
    std::vector<std::unique_ptr<Widget>> made;
    __attribute__((noipa)) void make() { made.push_back(std::make_unique<Widget>()); }
    __attribute__((noipa)) void sample() { discard(new Widget[64]); }
    __attribute__((noipa)) void discard(Widget *widgets) { delete[] widgets; }
};
} // namespace shop

int main(int argc, char **) {
    shop::Factory factory;
    for (int i = 0; i < 12288; i++) {
        factory.make();
        factory.sample();
    }
    try {
        std::printf("%p\n", new char[(1ULL << 60) * argc]);
    } catch (const std::bad_alloc &) {
        std::puts("refused");
    }
    std::fflush(stdout);
    return std::getchar() != EOF;
}
