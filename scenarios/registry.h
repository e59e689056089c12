// Lets scenario files train a module of your own, named by `model.registered`.
//
//   const lockstep::test::RegisterModel kClassifier("classifier", [] {
//     return std::make_shared<Classifier>();
//   });
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "lockstep/framework/module/module.h"

namespace lockstep::test {

/// What a scenario's `data` section makes for the module: batches of "inputs" and "targets". A file
/// without that section uses the module's own loaders, if it has any.
struct DataShape {
  int64_t inputs = 32;
  int64_t outputs = 2;
  bool classes = false;  ///< Targets are class numbers below `outputs`, and not rows of that width.
  /// If set, inputs and targets are rows of `inputs` token ids below it.
  int64_t vocabulary = 0;
};

struct RegisteredModel {
  std::function<std::shared_ptr<Module>()> make;
  DataShape shape;
};

/// Define one at namespace scope. `make` is called once in each process, after seeding.
class RegisterModel {
 public:
  RegisterModel(const std::string& name, std::function<std::shared_ptr<Module>()> make,
                DataShape shape = {}) {
    all()[name] = {std::move(make), shape};
  }

  static std::map<std::string, RegisteredModel>& all() {
    static std::map<std::string, RegisteredModel> models;
    return models;
  }
};

}  // namespace lockstep::test
