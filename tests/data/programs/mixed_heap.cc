// Each round keeps 5 MiB in a map and 6 MiB of zeros in a vector, loses 2 MiB, and frees 3 MiB.
// With an argument, it adds to the head of a linked list instead.
// With MI_MALLOC it calls mimalloc by its own names, as a program that has it linked in does.
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#ifdef MI_MALLOC
extern "C" void *mi_malloc(size_t);
extern "C" void mi_free(void *);
void *operator new(size_t size) { return mi_malloc(size); }
void operator delete(void *block) noexcept { mi_free(block); }
void operator delete(void *block, size_t) noexcept { mi_free(block); }
#endif

struct Link {
    Link *next;
    char text[40];
};

std::map<int, std::string> sessions;
std::vector<std::vector<char>> frames;
Link *chain;
char *volatile latest;

static void work() {
    std::vector<std::string> passing;
    for (int count = 0; count < 10000; count++) {
        sessions[sessions.size()] = std::string(440, 'x');
        passing.emplace_back(300, 'y');
        memset(latest = new char[200], 1, 200);
    }
    frames.emplace_back(6 << 20);
}

static void lengthen() {
    for (int count = 0; count < 50000; count++)
        chain = new Link{chain, {}};
}

int main(int count, char **) {
    while (getchar() != EOF) {
        std::thread(count > 1 ? lengthen : work).join();
        puts(""), fflush(stdout);
    }
}
