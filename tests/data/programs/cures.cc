// cures NAME leaky|cured: as cures.py, for the cures of native code.
#include <iostream>
#include <memory>
#include <string>

struct Session {
    virtual ~Session() = default;
    std::string body = std::string(4000, 'x');
    std::shared_ptr<Session> child, parent;
    std::weak_ptr<Session> weak_parent;
};

int main(int, char **arguments) {
    const std::string name = arguments[1];
    const bool is_cured = arguments[2] == std::string("cured");
    for (std::string line; std::getline(std::cin, line); std::cout << std::endl) {
        for (int count = 0; count < 60; count++) {
            if (name == "lost") {
                auto owner = std::make_unique<Session>();
                [[maybe_unused]] Session *volatile last = is_cured ? owner.get() : owner.release();
                continue;
            }
            auto session = std::make_shared<Session>();
            session->child = std::make_shared<Session>();
            session->child->weak_parent = session;
            session->child->parent = is_cured ? nullptr : session;
        }
    }
}
