// The events that get asynchronous work wrong, each as a few lines of user code would.
#pragma once

#include "lockstep/testing/events.h"

namespace lockstep::test::internal {

void touch_before_wait(const EventContext& context);
void forget_wait(const EventContext& context);
void read_copy_early(const EventContext& context);
void race_streams(const EventContext& context);
void free_while_in_use(const EventContext& context);
void cross_groups(const EventContext& context);
void reduce_strided(const EventContext& context);
void skip_backward_collective(const EventContext& context);
/// Ranks 0 and 1, 2 and 3 and so on each send, and then receive.
Action swap_with_neighbour(bool grouped);

}  // namespace lockstep::test::internal
