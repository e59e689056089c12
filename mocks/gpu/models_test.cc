// Whole models train on a virtual GPU as they do on the CPU.

#include <sstream>

#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

/// The losses of three Adam steps, followed by the model's parameters, gradients and buffers.
template <typename Make, typename Loss>
std::vector<Tensor> train(c10::Device device, torch::Dtype dtype, const Make& make,
                          const Tensor& input, const Loss& loss_of) {
  torch::manual_seed(1);
  auto model = make();
  const auto moved = [&](const Tensor& tensor) {
    return tensor.to(device, tensor.is_floating_point() ? dtype : tensor.scalar_type(),
                     /*non_blocking=*/true);
  };
  for (auto& tensor : model->parameters()) tensor.set_data(moved(tensor));
  for (auto& tensor : model->buffers()) tensor.set_data(moved(tensor));
  torch::optim::Adam optimizer(model->parameters(), 0.01);
  torch::manual_seed(2);

  std::vector<Tensor> record;
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = loss_of(model, moved(input));
    loss.backward();
    optimizer.step();
    record.push_back(loss.detach());
  }
  for (const auto& parameter : model->parameters()) {
    record.insert(record.end(), {parameter, parameter.grad()});
  }
  for (const auto& buffer : model->buffers()) record.push_back(buffer);
  return record;
}

class Models : public OnFourGpus {
 protected:
  Models() { torch::manual_seed(0); }

  template <typename Make, typename Loss>
  void expect_trains_as_on_cpu(const Make& make, const Tensor& input, const Loss& loss_of,
                               torch::Dtype dtype = torch::kFloat, double tolerance = 0) {
    const int64_t waits = process->host_synchronizations();
    const auto actual = train(kGpu, dtype, make, input, loss_of);
    EXPECT_EQ(process->host_synchronizations() - waits, expected_waits);
    EXPECT_THAT(process->touched(), ::testing::ElementsAre(3));
    const auto expected = train(kCpu, dtype, make, input, loss_of);
    EXPECT_FALSE(expected[0].equal(expected[2])) << "nothing was learned";
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(MatchesCpu(actual[i], expected[i], tolerance)) << "tensor " << i;
    }
  }

  int64_t expected_waits = 0;
};

const auto kMeanSquare = [](auto& model, const Tensor& x) {
  return model->forward(x).square().mean();
};

TEST_F(Models, Mlp) {
  expect_trains_as_on_cpu(
      [] { return nn::Sequential(nn::Linear(8, 16), nn::ReLU(), nn::Linear(16, 4)); },
      torch::randn({4, 8}),
      [](auto& model, const Tensor& x) {
        return nn::functional::cross_entropy(model->forward(x), torch::arange(4, x.device()));
      });
}

TEST_F(Models, CnnWithBatchNormAndPooling) {
  expect_trains_as_on_cpu(
      [] {
        return nn::Sequential(nn::Conv2d(3, 4, 3), nn::BatchNorm2d(4), nn::SiLU(), nn::MaxPool2d(2),
                              nn::Conv2d(nn::Conv2dOptions(4, 4, 3).groups(4)), nn::GroupNorm(2, 4),
                              nn::ConvTranspose2d(4, 2, 2), nn::AdaptiveAvgPool2d(2), nn::Flatten(),
                              nn::Linear(8, 2));
      },
      torch::randn({4, 3, 12, 12}), kMeanSquare);
}

TEST_F(Models, Embeddings) {
  const Tensor words = torch::randint(10, {4, 3});
  expect_trains_as_on_cpu([] { return nn::Embedding(nn::EmbeddingOptions(10, 4).padding_idx(0)); },
                          words, kMeanSquare);
  expect_trains_as_on_cpu([] { return nn::EmbeddingBag(10, 4); }, words, kMeanSquare);
}

TEST_F(Models, Lstm) {
  for (const bool bias : {true, false}) {
    expect_trains_as_on_cpu(
        [&] {
          return nn::LSTM(nn::LSTMOptions(3, 5).num_layers(2).bidirectional(true).bias(bias));
        },
        torch::randn({4, 2, 3}),
        [](auto& model, const Tensor& x) {
          const auto [output, state] = model->forward(x);
          return output.square().mean() + std::get<1>(state).sum();
        },
        torch::kDouble, 1e-10);
  }
}

TEST_F(Models, LstmCellWhoseHiddenStateGoesUnused) {
  expect_trains_as_on_cpu(
      [] { return nn::LSTMCell(3, 5); }, torch::randn({2, 3}),
      [](auto& model, const Tensor& x) { return std::get<1>(model->forward(x)).sum(); },
      torch::kDouble, 1e-10);
}

TEST_F(Models, Gru) {
  for (const bool bias : {true, false}) {
    expect_trains_as_on_cpu(
        [&] { return nn::GRU(nn::GRUOptions(3, 5).num_layers(2).bias(bias)); },
        torch::randn({4, 2, 3}),
        [](auto& model, const Tensor& x) { return std::get<0>(model->forward(x)).square().mean(); },
        torch::kDouble, 1e-10);
  }
}

TEST_F(Models, TransformerEncoderLayerWithDropout) {
  // Each forward pass of LibTorch's attention compares query, key and value with torch::equal.
  expected_waits = 3 * 2;
  expect_trains_as_on_cpu(
      [] {
        return nn::TransformerEncoderLayer(
            nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16).dropout(0.25));
      },
      torch::randn({5, 2, 8}), kMeanSquare, torch::kDouble, 1e-10);
}

TEST_F(Models, SaveAndLoadKeepValuesAndDevices) {
  nn::Linear saved(3, 2);
  const Tensor weight = saved->weight.clone();
  saved->to(kGpu);
  std::stringstream file;
  torch::save(saved, file);

  nn::Linear loaded(3, 2);
  torch::load(loaded, file);
  EXPECT_TRUE(MatchesCpu(loaded->weight, weight));
  file.seekg(0);
  torch::load(loaded, file, kCpu);
  EXPECT_TRUE(loaded->weight.equal(weight));

  const Tensor column =
      torch::pickle_load(torch::pickle_save(saved->weight.select(1, 2))).toTensor();
  EXPECT_TRUE(MatchesCpu(column, weight.select(1, 2)));
}

TEST_F(Models, AutocastRunsProductsLowAndSoftmaxInFloat32) {
  const Tensor x = torch::randn({4, 8});
  for (const auto dtype : {torch::kHalf, torch::kBFloat16}) {
    const Tensor weight = torch::randn({3, 8}).requires_grad_();
    const Tensor gpu_weight = weight.detach().to(kGpu).requires_grad_();

    at::autocast::set_autocast_dtype(at::kCUDA, dtype);
    at::autocast::set_autocast_enabled(at::kCUDA, true);
    const Tensor logits = torch::linear(x.to(kGpu), gpu_weight);
    const Tensor loss = (logits.log_softmax(1) * logits.softmax(1)).sum();
    at::autocast::set_autocast_enabled(at::kCUDA, false);
    at::autocast::clear_cache();
    loss.backward();

    const Tensor cpu_logits = torch::linear(x.to(dtype), weight.to(dtype));
    const Tensor cpu_loss =
        (cpu_logits.to(torch::kFloat).log_softmax(1) * cpu_logits.to(torch::kFloat).softmax(1))
            .sum();
    cpu_loss.backward();
    EXPECT_TRUE(MatchesCpu(logits, cpu_logits));
    EXPECT_TRUE(MatchesCpu(loss, cpu_loss));
    EXPECT_TRUE(MatchesCpu(gpu_weight.grad(), weight.grad()));
  }
}

TEST_F(Models, UnscalingFindsOverflowedGradients) {
  Tensor found = torch::zeros({1}, kGpu);
  const Tensor inverse_scale = torch::full({}, 0.25, kGpu);
  const Tensor gradient = torch::full({2}, 8.0, kGpu);
  at::_amp_foreach_non_finite_check_and_unscale_({gradient}, found, inverse_scale);
  EXPECT_TRUE(MatchesCpu(gradient, torch::full({2}, 2.0)));
  EXPECT_EQ(found.item<float>(), 0);
  at::_amp_foreach_non_finite_check_and_unscale_({gradient, gradient / 0}, found, inverse_scale);
  EXPECT_EQ(found.item<float>(), 1);
}

}  // namespace
}  // namespace lockstep::test
