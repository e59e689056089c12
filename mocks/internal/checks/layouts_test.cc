// Which parameters the checks take for replicas, in loops that are parallel by hand.

#include <random>

#include "lockstep/framework/strategies/internal/plain_reducer.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

auto Passes() { return AllOf(Completed(), Field(&Report::findings, IsEmpty())); }

template <typename... Texts>
auto Diverged(const Texts&... texts) {
  return EndedIn(Outcome::kDiverged, Says(texts...));
}

Report on_gpus(int world_size, const std::function<void(const Communicator&)>& body) {
  return run_ranks({.world_size = world_size, .backend = "nccl"}, body);
}

/// Tensor parallelism in groups of neighbours, and data parallelism across the groups. Every
/// gradient of `slice` is the same, so that being equal proves nothing.
struct Mesh {
  int tensor = 2;
  int data = 1;
  bool sums_the_scale = true;
  bool averages_the_slice = true;
  bool slices_start_equal = false;
  bool replicas_start_equal = true;
  bool tells = false;
  bool clears_gradients = false;
  bool shards_the_samples = true;

  Report run() const {
    return on_gpus(tensor * data, [&](const Communicator& ranks) {
      const int part = ranks.rank() % tensor;
      const int shard = ranks.rank() / tensor;
      std::vector<int> replicas;
      std::optional<Communicator> peers;
      for (int each = 0; each < tensor; ++each) {
        std::vector<int> members(data);
        for (int i = 0; i < data; ++i) members[i] = each + i * tensor;
        if (each == part) replicas = members;
        if (data == 1) continue;
        if (auto group = current_host().new_group(ranks.process_group(), {.ranks = members}))
          peers.emplace(group, ranks.device());
      }
      nn::Module model;
      const double start =
          1 + (slices_start_equal ? 0 : part) + (replicas_start_equal ? 0 : shard * 0.1);
      const at::Tensor slice =
          model.register_parameter("slice", at::full({2}, start, ranks.device()));
      const at::Tensor scale = model.register_parameter("scale", at::ones({2}, ranks.device()));
      torch::optim::SGD sgd(model.parameters(), 0.01);
      for (int64_t step = 0; step < 4; ++step) {
        sgd.zero_grad();
        (slice * scale * (slices_start_equal ? 1 + part : 1)).sum().backward();
        if (sums_the_scale) ranks.all_reduce(scale.grad());
        if (peers && averages_the_slice) peers->all_reduce(slice.grad());
        if (!averages_the_slice) slice.grad().add_(shard);
        sgd.step();
        if (clears_gradients) sgd.zero_grad();
        const std::vector<int64_t> samples{step % 2 * data + (shards_the_samples ? shard : 0)};
        StepNotes notes{.epoch = step / 2, .samples = samples, .dataset_size = 2 * data};
        if (tells) notes.replicas = replicas;
        if (tells) notes.slices = {"slice"};
        note_step(model, notes);
      }
    });
  }
};

TEST(Layouts, ASharedParameterThatDriftsIsNamedAndASliceIsNot) {
  EXPECT_THAT(Mesh().run(), Passes());
  EXPECT_THAT(Mesh{.sums_the_scale = false}.run(), Diverged("scale differs", "step 1"));
}

TEST(Layouts, AnyMeshPassesAndEachMistakeInItIsNamed) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 16; ++trial) {
    const Mesh right{.tensor = 2 + static_cast<int>(random() % 2),
                     .data = 2 + static_cast<int>(random() % 2),
                     .tells = random() % 2 == 0,
                     .clears_gradients = random() % 2 == 0};
    SCOPED_TRACE(trial);
    const auto without = [&](bool Mesh::* care) {
      Mesh wrong = right;
      wrong.*care = false;
      return wrong.run();
    };
    EXPECT_THAT(right.run(), Passes());
    EXPECT_THAT(without(&Mesh::sums_the_scale), Diverged("scale differs"));
    EXPECT_THAT(without(&Mesh::averages_the_slice), Diverged("slice differs"));
    EXPECT_THAT(without(&Mesh::replicas_start_equal), Diverged("slice differs"));
    EXPECT_THAT(without(&Mesh::shards_the_samples), HasFinding("duplicate_samples"));
  }
}

TEST(Layouts, SlicesThatStartEqualMustBeTold) {
  EXPECT_THAT(Mesh{.slices_start_equal = true}.run(),
              Diverged("slice differs", "StepNotes::slices"));
  EXPECT_THAT((Mesh{.data = 2, .slices_start_equal = true, .tells = true}.run()), Passes());
}

TEST(Layouts, ReplicasAloneLimitTheComparisonToThem) {
  const auto drift = [](int drifter) {
    return on_gpus(4, [&](const Communicator& ranks) {
      nn::Module model;
      const at::Tensor w = model.register_parameter("w", at::zeros({1}));
      w.detach().add_(ranks.rank() == drifter ? 7 : ranks.rank() % 2);
      note_step(model, {.replicas = {ranks.rank() % 2, ranks.rank() % 2 + 2}});
    });
  };
  EXPECT_THAT(drift(-1), Passes());
  EXPECT_THAT(drift(3), Diverged("w differs", "rank 1 ", "rank 3 "));
}

TEST(Layouts, NotesThatNameNothingAreRefused) {
  const auto note = [](const StepNotes& notes) {
    return on_gpus(2, [&](const Communicator& /*ranks*/) { note_step(ToyModel(), notes); });
  };
  EXPECT_THAT(note({.slices = {"net"}}), Completed());
  EXPECT_THAT(note({.slices = {"ne"}}), EndedIn(Outcome::kMisconfigured, Says("\"ne\"")));
  EXPECT_THAT(note({.replicas = {0, 2}}), EndedIn(Outcome::kMisconfigured, Says("0 to 1")));
}

enum class Averaging { kEach, kCopies, kOneBucket, kScaledBucket, kHooks, kReducer };

void backward_and_average(Averaging how, const std::vector<at::Tensor>& parameters,
                          const std::function<at::Tensor()>& loss, const Communicator& ranks) {
  const auto summed = [&](const at::Tensor& gradient) {
    at::Tensor sum = gradient.clone();
    ranks.all_reduce(sum);
    return sum;
  };
  if (how == Averaging::kReducer) {
    lockstep::internal::PlainReducer reducer(parameters, {{0, 1}}, ranks.process_group(), 1 << 20,
                                             /*find_unused=*/false);
    const at::Tensor value = loss();
    reducer.prepare_for_backward({value});
    return value.backward();
  }
  for (const at::Tensor& each : parameters) {
    if (how == Averaging::kHooks) each.register_hook(summed);
  }
  loss().backward();
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& each : parameters) {
    if (how == Averaging::kEach) ranks.all_reduce(each.grad());
    if (how == Averaging::kCopies) each.grad().copy_(summed(each.grad()));
    pieces.push_back(each.grad().view(-1));
  }
  if (how != Averaging::kOneBucket && how != Averaging::kScaledBucket) return;
  if (how == Averaging::kScaledBucket) pieces.push_back(loss().detach().view(-1));
  const at::Tensor bucket = summed(at::cat(pieces) / ranks.world_size());
  int64_t offset = 0;
  for (const at::Tensor& piece : pieces) {
    piece.copy_(bucket.narrow(0, offset, piece.numel()));
    offset += piece.numel();
  }
}

TEST(Layouts, InitialWeightsThatWereNotBroadcastAreNamedHoweverGradientsAreAveraged) {
  const auto train = [](Averaging how, bool one_seed, bool clears) {
    return on_gpus(3, [&](const Communicator& ranks) {
      torch::manual_seed(one_seed || ranks.rank() > 0 ? 1 : 0);
      nn::Linear model(4, 2);
      model->to(ranks.device());
      torch::optim::Adam adam(model->parameters());
      const at::Tensor x = at::full({3, 4}, 1.0 + ranks.rank(), ranks.device());
      backward_and_average(
          how, model->parameters(), [&] { return model(x).square().mean(); }, ranks);
      adam.step();
      if (clears) adam.zero_grad();
      note_step(*model);
    });
  };
  using enum Averaging;
  const auto named = Diverged("differs", "Broadcast the initial parameters");
  for (const Averaging how : {kEach, kCopies, kOneBucket, kScaledBucket, kHooks, kReducer}) {
    SCOPED_TRACE(static_cast<int>(how));
    EXPECT_THAT(train(how, /*one_seed=*/true, /*clears=*/false), Passes());
    EXPECT_THAT(train(how, /*one_seed=*/false, /*clears=*/false), named);
    EXPECT_THAT(train(how, /*one_seed=*/false, /*clears=*/true), named);
  }
}

TEST(Layouts, ExpertsMayHaveOtherNamesAndShapesBesideASharedRouter) {
  const auto train = [](int64_t synced_steps) {
    return on_gpus(3, [&](const Communicator& ranks) {
      torch::manual_seed(0);
      nn::Module model;
      nn::Linear router = model.register_module("router", nn::Linear(4, 4));
      torch::manual_seed(1 + ranks.rank());
      nn::Linear wide = model.register_module("wide", nn::Linear(4, 2 + ranks.rank()));
      nn::Linear own =
          model.register_module("own" + std::to_string(ranks.rank()), nn::Linear(4, 4));
      nn::Linear sliced = model.register_module("sliced", nn::Linear(4, 4));
      nn::init::zeros_(sliced->bias);
      model.register_module("idle", nn::Linear(4, 4));
      model.register_parameter("frozen", at::randn({4}), /*requires_grad=*/false);
      model.to(ranks.device());
      torch::optim::SGD sgd(model.parameters(), 0.1);
      for (int64_t step = 0; step < 4; ++step) {
        sgd.zero_grad();
        const at::Tensor loss =
            wide(own(sliced(router(at::randn({2, 4}, ranks.device()))))).square().mean();
        loss.backward();
        ranks.all_reduce(loss.detach());
        ranks.all_reduce(router->weight.grad());
        if (step < synced_steps) ranks.all_reduce(router->bias.grad());
        sgd.step();
        note_step(model);
      }
    });
  };
  EXPECT_THAT(train(4), Passes());
  EXPECT_THAT(train(2), Diverged("router.bias differs", "step 3"));
}

TEST(Layouts, StagesOfAPipelineMayBeBuiltAlike) {
  const Report report = on_gpus(2, [](const Communicator& ranks) {
    nn::Sequential stage(nn::Linear(4, 4), nn::LayerNorm(nn::LayerNormOptions({4})));
    stage->to(ranks.device());
    torch::optim::SGD sgd(stage->parameters(), 0.1);
    c10d::ProcessGroup& group = *ranks.process_group();
    const int other = 1 - ranks.rank();
    for (int step = 0; step < 3; ++step) {
      sgd.zero_grad();
      std::vector received{at::empty({2, 4}, ranks.device())};
      if (ranks.rank() == 0) {
        const at::Tensor output = stage->forward(at::randn({2, 4}, ranks.device()));
        std::vector sent{output.detach()};
        group.send(sent, other, 0)->wait();
        group.recv(received, other, 0)->wait();
        output.backward(received[0]);
      } else {
        group.recv(received, other, 0)->wait();
        stage->forward(received[0].requires_grad_()).exp().mean().backward();
        std::vector sent{received[0].grad()};
        group.send(sent, other, 0)->wait();
      }
      sgd.step();
      note_step(*stage);
    }
  });
  EXPECT_THAT(report, Passes());
}

}  // namespace
}  // namespace lockstep::test
