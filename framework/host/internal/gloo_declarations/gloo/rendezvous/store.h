// What ProcessGroupGloo.hpp needs of Gloo's store. See context.h.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gloo::rendezvous {

class Store {
 public:
  using Keys = std::vector<std::string>;

  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const Keys&) = 0;
  virtual void wait(const Keys&, const std::chrono::milliseconds&) = 0;
};

}  // namespace gloo::rendezvous
