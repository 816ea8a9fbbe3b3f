// Leaks in the way that its argument names: some more for each line on its input.
#include <deque>
#include <iostream>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

struct Session {
    virtual ~Session() = default;
    std::vector<char> buffer = std::vector<char>(3000, 's');
    std::shared_ptr<Session> peer;
};

struct Server {
    int port = 0;
    std::unordered_map<int, std::unique_ptr<Session>> sessions;
};

namespace app {
std::map<int, std::shared_ptr<Session>> by_id;
std::list<std::string> log;
std::vector<Session *> all;
std::deque<std::string> backlog;
Server *server = new Server;
thread_local std::vector<std::string> scratch;
} // namespace app
void *volatile latest;

static void serve(const std::string &way) {
    std::map<int, std::string> local;
    int id = 0;
    for (std::string line; std::getline(std::cin, line); std::cout << std::endl)
        for (int end = id + 200; id < end; id++) {
            if (way == "map" || way == "thread")
                app::by_id[id] = std::make_shared<Session>();
            if (way == "list")
                app::log.emplace_back(3000, 'l');
            if (way == "vector")
                app::all.push_back(new Session);
            if (way == "deque")
                app::backlog.emplace_back(3000, 'd');
            if (way == "member")
                app::server->sessions[id] = std::make_unique<Session>();
            if (way == "local")
                local[id].assign(3000, 'l');
            if (way == "thread_local")
                app::scratch.emplace_back(3000, 't');
            if (way == "lost")
                latest = new Session;
            if (way == "cycle") {
                auto session = std::make_shared<Session>();
                (session->peer = std::make_shared<Session>())->peer = session;
            }
        }
}

int main(int, char **argv) {
    const std::string way = argv[1];
    way == "thread" ? std::thread(serve, way).join() : serve(way);
}
