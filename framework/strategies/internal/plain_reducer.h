// c10d's reducer with the options that Lockstep uses, on every supported release of LibTorch.
#pragma once

#include <utility>

#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace lockstep::internal {

class PlainReducer : public c10d::Reducer {
 public:
  PlainReducer(const std::vector<at::Tensor>& parameters,
               const std::vector<std::vector<size_t>>& buckets,
               const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t bytes, bool find_unused)
      : PlainReducer(std::in_place, parameters, buckets, group, std::vector<bool>(), bytes,
                     find_unused,
                     /*gradient_as_bucket_view*/ false, std::unordered_map<size_t, std::string>(),
                     bytes, /*skip_all_reduce_unused_params*/ false, /*use_python_reducer*/ false) {
  }

 private:
  template <typename... Arguments>
    requires requires(const Arguments&... each) { c10d::Reducer(each...); }
  explicit PlainReducer(std::in_place_t /*tag*/, const Arguments&... arguments)
      : c10d::Reducer(arguments...) {}

  // Later releases also ask for a list of bucket sizes.
  template <typename... Arguments>
  explicit PlainReducer(std::in_place_t /*tag*/, const Arguments&... arguments)
      : c10d::Reducer(arguments..., std::vector<int64_t>()) {}
};

}  // namespace lockstep::internal
