// Tells the user's own stack frames from those of what the user calls.
#pragma once

#include <string_view>

namespace lockstep::test::internal::recorder {

/// In rising order of interest.
enum class Author {
  kPlatform,  ///< PyTorch, Lockstep, Python and the C++ library.
  kPackage,   ///< Anything else that is installed, which may be the user's own program.
  kUser,
};

Author author_of(std::string_view file);

}  // namespace lockstep::test::internal::recorder
