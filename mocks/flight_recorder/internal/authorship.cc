#include "lockstep/mocks/flight_recorder/internal/authorship.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal::recorder {

Author author_of(std::string_view file) {
  const std::string path = "/" + std::string(file);
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](auto part) { return path.find(part) != path.npos; });
  };
  // Code with no file, a library with no line numbers, and the C of Python and libc.
  if (file.empty() || file == "??" || file.starts_with("<frozen") || file.ends_with(".so") ||
      has({".so."}) || file.ends_with(".c") || file.ends_with(".S")) {
    return Author::kPlatform;
  }
  // A user's folder may be called torch too, so a checkout is known by what is below that.
  if (has({"-packages/torch/", "/torch/_", "/torch/amp/", "/torch/autograd/", "/torch/csrc/",
           "/torch/cuda/", "/torch/distributed/", "/torch/fx/", "/torch/multiprocessing/",
           "/torch/nn/", "/torch/optim/", "/torch/utils/", "/ATen/", "/c10/", "/pybind11/",
           "/include/c++/"}) ||
      is_lockstep_source(file)) {
    return Author::kPlatform;
  }
  if (has({"/site-packages/", "/dist-packages/"}) || file.starts_with('<')) return Author::kPackage;
  return has({"/lib/python3", "/lib64/python3"}) ? Author::kPlatform : Author::kUser;
}

}  // namespace lockstep::test::internal::recorder
