// Weights from other people's files, and back.

#include <random>

#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/safetensors.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using lockstep::internal::open_weights;

/// The model of samples/python/save_each_way.py.
struct Tied : nn::Module {
  explicit Tied(bool has_head = true) {
    const auto embedding = register_module("0", nn::Embedding(5, 3));
    register_module("1", nn::BatchNorm1d(3));
    const auto head = register_module("2", std::make_shared<nn::Module>());
    if (has_head) head->register_parameter("weight", embedding->weight);
    head->register_parameter("bias", at::zeros({5}));
  }
  at::Tensor values() const {
    std::vector<at::Tensor> tensors;
    for (const char* name : {"0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var",
                             "1.num_batches_tracked", "2.bias"}) {
      tensors.push_back(state_dict(*this).get<at::Tensor>(name));
    }
    return flat(tensors);
  }
  bool counts_up() const { return values().equal(at::arange(33, at::kDouble)); }
};

fs::path from_python(const std::string& name) {
  return fs::absolute("framework/checkpoint/samples/python/" + name);
}

std::string safetensors(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\0');
}

class Weights : public Test {
 protected:
  fs::path put(const std::string& name, std::string_view bytes) {
    write_atomically(disk, name, bytes);
    return at(name);
  }
  fs::path put(const State& weights) { return put("weights.pt", to_bytes(weights.value())); }
  fs::path at(const std::string& name) const { return folder.path() / name; }

  ScratchFolder folder;
  DiskFileSystem disk{folder.path()};
};

TEST_F(Weights, ComeFromEachKindOfFileThatPythonSaves) {
  for (const auto& [name, prefix] : {std::pair{"state_dict.pt", ""},
                                     {"protocol_5.pt", ""},
                                     {"parameters.pt", ""},
                                     {"module.pt", ""},
                                     {"script.pt", ""},
                                     {"model.safetensors", ""},
                                     {"", ""},
                                     {"nested.pt", "model"},
                                     {"lightning.ckpt", "model."}}) {
    Tied model;
    model.to(at::kDouble);
    EXPECT_TRUE(load_weights(model, from_python(name), {.prefix = prefix}).empty()) << name;
    EXPECT_TRUE(model.counts_up()) << name;
  }
  EXPECT_FALSE(fs::exists("ran"));
}

TEST_F(Weights, ComeFromLibTorchsOwnFiles) {
  const auto saved = std::make_shared<Tied>();
  load_weights(*saved, from_python("state_dict.pt"));
  torch::save(saved, at("module.pt").string());
  c10::Dict<std::string, at::Tensor> typed;
  for (const auto& each : lockstep::internal::whole_tensors(*saved))
    typed.insert(each.name, each.values);
  const std::vector<char> pickle = torch::pickle_save(typed);
  for (const fs::path& path : {at("module.pt"), put("typed.pt", {pickle.data(), pickle.size()})}) {
    Tied model;
    load_weights(model, path);
    EXPECT_TRUE(model.counts_up()) << path;
  }
}

TEST_F(Weights, ThatAreTiedNeedOnlyOneOfTheirNamesOnEitherSide) {
  for (const char* name : {"state_dict.pt", "model.safetensors"}) {
    Tied headless(/*has_head=*/false);
    load_weights(headless, from_python(name));
    EXPECT_TRUE(headless.counts_up());
    for (const std::string dropped : {"0.weight", "2.weight"}) {
      Tied model;
      load_weights(model, from_python(name), {.rename = [&](const std::string& each) {
                     return each == dropped ? "" : each;
                   }});
      EXPECT_TRUE(model.counts_up());
    }
  }
}

TEST_F(Weights, ThatDifferUnderTheNamesOfATiedTensorAreRefused) {
  Tied model;
  const at::Tensor before = model.values();
  State weights = state_dict(Tied());
  weights.set("2.weight", at::ones({5, 3}));
  EXPECT_THAT([&] { load_weights(model, put(weights)); },
              Refuses<CheckpointError>("0.weight and 2.weight are one tensor"));
  EXPECT_TRUE(model.values().equal(before));
}

TEST_F(Weights, ThatDoNotFitAreListedBeforeAnyChangeOrSkippedOnRequest) {
  nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 2));
  model->register_buffer("inv_freq", at::ones({2}));
  const at::Tensor before = flat(model->parameters());
  State weights;
  weights.set("0.weight", at::full({2, 2}, 7.0));
  weights.set("0.bias", at::ones({3}));
  weights.set("1.weight", at::ones({2, 2}, at::kChar));
  weights.set("scale", at::ones({1}));
  const fs::path path = put(weights);
  EXPECT_THAT([&] { load_weights(*model, path); },
              Refuses<CheckpointError>(path.string(), "1.bias is missing", "0.bias has shape [3]",
                                       "1.weight is quantized", "scale is not in the module"));
  EXPECT_TRUE(flat(model->parameters()).equal(before));

  const LoadReport report = load_weights(*model, path, {.strict = false});
  EXPECT_THAT(report.missing, ElementsAre("1.bias"));
  EXPECT_THAT(report.unexpected, ElementsAre("scale"));
  EXPECT_THAT(report.mismatched, SizeIs(2));
  EXPECT_TRUE(flat(model->parameters()).equal(at::cat({at::full({4}, 7.0), before.slice(0, 4)})));
  EXPECT_THAT(load_weights(*model, path, {.strict = false, .optional = {"1.*", "scale"}}).missing,
              ElementsAre("inv_freq"));
}

TEST_F(Weights, UnderAnotherPrefixGetAHint) {
  Tied model;
  const fs::path path = from_python("lightning.ckpt");
  EXPECT_THAT([&] { load_weights(model, path); },
              Refuses<CheckpointError>("begin with \"model.\""));
  EXPECT_THAT([&] { load_weights(model, path, {.strict = false, .prefix = "net."}); },
              Refuses<CheckpointError>("prefix \"net.\"", "model.0.weight"));
}

TEST_F(Weights, BesideTheStateDictAreReachedByTheirPrefix) {
  const auto filled = [](double value) {
    State weights;
    weights.set("weight", at::full({1, 1}, value));
    return weights;
  };
  State file;
  file.set("state_dict", filled(1));
  file.set("state_dict_ema", filled(2));
  const fs::path path = put(file);
  nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
  for (const auto& [prefix, value] : {std::pair{"", 1}, {"state_dict_ema", 2}, {"state_dict", 1}}) {
    load_weights(*layer, path, {.prefix = prefix});
    EXPECT_EQ(layer->weight.item<double>(), value) << prefix;
  }
  export_weights(path, at("ema"), {.prefix = "state_dict_ema"});
  EXPECT_EQ(open_weights(at("ema"))->at("weight").read_whole().item<double>(), 2);
}

TEST_F(Weights, ThatCannotBeReadAreRefusedOnlyIfTheyAreAskedFor) {
  const fs::path sparse = from_python("sparse.pt");
  nn::Linear layer(2, 2);
  const auto refuses = Refuses<CheckpointError>(sparse.string(), "sparse_tensor", "name is weight");
  EXPECT_THAT([&] { load_weights(*layer, sparse, {.strict = false}); }, refuses);
  EXPECT_THAT([&] { export_weights(sparse, at("out")); }, refuses);
  const LoadReport report = load_weights(
      *layer, sparse, {.strict = false, .rename = [](const std::string&) { return ""; }});
  EXPECT_THAT(report.missing, ElementsAre("weight", "bias"));
}

TEST_F(Weights, OfAnExportAreNotReplacedByNone) {
  export_weights(from_python("state_dict.pt"), at("out"));
  EXPECT_THAT([&] { export_weights(put(State()), at("out")); },
              Refuses<CheckpointError>("no tensors"));
  Tied model;
  load_weights(model, at("out"));
  EXPECT_TRUE(model.counts_up());
}

TEST_F(Weights, ReachAModuleOnItsGpu) {
  EXPECT_THAT(run({.gpus_per_node = 2},
                  [&] {
                    Tied model;
                    model.to(at::Device("cuda:1"));
                    load_weights(model, from_python("nested.pt"), {.prefix = "model"});
                    save_weights(model, "out");
                    Tied loaded;
                    load_weights(loaded, "out");
                    EXPECT_TRUE(model.counts_up() && loaded.counts_up());
                  }),
              Completed());
}

TEST_F(Weights, InABadFileAreRefusedWithTheCause) {
  const auto entry = [](const std::string& rest) {
    return R"({"w":{"dtype":"F32",)" + rest + "}}";
  };
  const std::string sound = entry(R"("shape":[2],"data_offsets":[0,8])");
  put("two/a.safetensors", safetensors(sound, 8));
  put("two/b.safetensors", safetensors(sound, 8));
  put("lone/model-00001-of-00002.safetensors", safetensors(sound, 8));
  put("none/config.json", "{}");
  const auto index = [&](const std::string& name, const std::string& text) {
    put(name + "/a.safetensors", safetensors(sound, 8));
    return put(name + "/model.safetensors.index.json", text).parent_path();
  };
  const std::vector<std::pair<fs::path, std::string>> cases{
      {put("1.safetensors", std::string("\0\0\0\0\0\1\0\0{}", 10)), "header of 1099511627776"},
      {put("2.safetensors",
           safetensors(entry(R"("shape":[274877906944],"data_offsets":[0,1099511627776])"), 8)),
       "truncated"},
      {put("3.safetensors", safetensors(entry(R"("shape":[3],"data_offsets":[0,8])"), 8)), "shape"},
      {put("4.safetensors", safetensors(entry(R"("shape":[-2],"data_offsets":[0,8])"), 8)),
       "lacks"},
      {put("5.safetensors", safetensors(entry(R"("shape":[2],"data_offsets":[4,12])"), 12)),
       "begin"},
      {put("6.safetensors", safetensors(sound, 7)), "truncated"},
      {put("7.safetensors", safetensors(sound, 9)), "damaged"},
      {put("8.safetensors", safetensors(std::string(100000, '['), 0)), "not a JSON object"},
      {put("9.safetensors", "version https://git-lfs.github.com/spec/v1\n"), "Git LFS"},
      {from_python("legacy.pt"), "before 1.6"},
      {from_python("../v1-sharded.ckpt/index.pt"), "Give the folder"},
      {put("dcp/__0_0.distcp", "").parent_path(), "dcp_to_torch"},
      {at("two"), "several safetensors files"},
      {at("lone"), "one of several"},
      {at("none"), "no safetensors file"},
      {index("a", R"({"weight_map": {"w": "b.safetensors"}})"), "b.safetensors: it is missing"},
      {index("b", R"({"weight_map": {"x": "a.safetensors"}})"), "it lacks x"},
      {index("c", R"({"weight_map": {"w": "../1.safetensors"}})"), "no file of its folder"},
      {index("d", "{\n\"weight_map\": {,}}"), "line 2"},
      {index("e", R"({"weight_map": {"w": "."}})"), "no file of its folder"}};
  for (const auto& [path, cause] : cases) {
    EXPECT_THAT([&] { open_weights(path); }, Refuses<CheckpointError>(path.string(), cause));
  }
  EXPECT_THAT([&] { open_weights(at("absent")); }, Refuses<IoError>("absent", "No such file"));
}

TEST_F(Weights, WithAnyBitFlippedOrCutOffAreRefusedOrTheSame) {
  const std::string good = disk.read(from_python("state_dict.pt"));
  int refused = 0;
  for (size_t i = 0; i < good.size(); i += 7) {
    std::string bad = i % 2 == 0 ? good : good.substr(0, i);
    if (i % 2 == 0) bad[i] = static_cast<char>(bad[i] ^ (1 << i / 2 % 8));
    disk.write("bad.pt", bad);
    Tied model;
    const at::Tensor before = model.values();
    try {
      load_weights(model, at("bad.pt"));
      EXPECT_TRUE(model.counts_up()) << i;
    } catch (const CheckpointError&) {
      EXPECT_TRUE(model.values().equal(before)) << i;
      ++refused;
    }
  }
  EXPECT_GT(refused, good.size() / 14);
}

TEST_F(Weights, GoToAFolderOfShardsAndBackInAnotherDtype) {
  put("out/config.json", "{}");
  put("out/model.safetensors", "an older export");
  export_weights(from_python("lightning.ckpt"), at("out"),
                 {.dtype = at::kHalf, .prefix = "model", .max_shard_bytes = 50});
  EXPECT_THAT(disk.list("out"),
              ElementsAre("config.json", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", "model.safetensors.index.json"));
  EXPECT_EQ(open_weights(at("out"))->at("2.weight").dtype, at::kHalf);
  EXPECT_EQ(open_weights(at("out"))->at("1.num_batches_tracked").dtype, at::kLong);
  export_weights(at("out"), at("out"), {.dtype = at::kDouble, .max_shard_bytes = 140});
  Tied model;
  load_weights(model, at("out"));
  EXPECT_TRUE(model.counts_up());

  const auto names = disk.list("out");
  model.parameters()[0].detach().fill_(1e6);
  EXPECT_THAT([&] { save_weights(model, at("out"), {.dtype = at::kHalf}); },
              Refuses<CheckpointError>("0.weight", "too large for float16"));
  EXPECT_EQ(disk.list("out"), names);
}

/// Counts the bytes that are read by range.
struct CountingDisk : DiskFileSystem, ForwardingHost {
  struct File : OpenFile {
    File(std::unique_ptr<OpenFile> file, int64_t& count) : inner(std::move(file)), bytes(count) {}
    int64_t size() const override { return inner->size(); }
    void read(int64_t offset, std::span<char> into) const override {
      bytes += std::ssize(into);
      inner->read(offset, into);
    }
    std::unique_ptr<OpenFile> inner;
    int64_t& bytes;
  };
  FileSystem& files() const override { return const_cast<CountingDisk&>(*this); }
  std::unique_ptr<OpenFile> open(const Path& path) override {
    return std::make_unique<File>(DiskFileSystem::open(path), bytes);
  }
  int64_t bytes = 0;
  ScopedHost scope{*this};
};

TEST_F(Weights, OfOnePartCostOnlyItsBytes) {
  nn::Linear layer(4096, 300);
  save_weights(*layer, at("a.safetensors"));
  CountingDisk counting;
  const auto source = open_weights(at("a.safetensors"));
  EXPECT_LT(std::exchange(counting.bytes, 0), 1000);
  const Part columns{{300, 4096}, {{0, 1024}, {300, 1024}}, 500, 200000};
  EXPECT_TRUE(source->read("weight", columns).equal(columns.cut_from(layer->weight)));
  EXPECT_EQ(counting.bytes, 4 * columns.size());
  EXPECT_TRUE(source->at("weight").read_whole().equal(layer->weight));  // In several chunks.
}

TEST_F(Weights, OfAnyPartInAnyOrderOfDimensionsAreThoseOfTheWhole) {
  std::mt19937 random(20);
  const auto draw = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  for (int round = 0; round < 100; ++round) {
    std::vector<int64_t> sizes(draw(5));
    std::vector<int64_t> order(sizes.size());
    for (int64_t& size : sizes) size = 1 + draw(14);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    const at::Tensor whole = at::rand(sizes, at::kDouble).permute(order);
    Part part = Part::all_of(whole.sizes());
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      part.block.offsets[dim] = draw(part.whole[dim]);
      part.block.sizes[dim] = 1 + draw(part.whole[dim] - part.block.offsets[dim]);
    }
    const at::Tensor block = part.block.of(whole).flatten();
    part.begin = draw(block.numel());
    part.end = part.begin + 1 + draw(block.numel() - part.begin);
    State weights;
    weights.set("w", whole);
    disk.write("w.pt", to_bytes(weights.value()));
    EXPECT_TRUE(
        open_weights(at("w.pt"))->read("w", part).equal(block.slice(0, part.begin, part.end)));
  }
}

TEST(Pieces, CoverATensorOnlyIfTheyHaveEachElementOnce) {
  const auto cover = [](const std::vector<Box>& boxes) {
    lockstep::internal::StoredTensor tensor{at::kFloat, {4, 4}};
    for (const Box& box : boxes) tensor.pieces.push_back({.box = box});
    return tensor.is_covered();
  };
  const Box top{{0, 0}, {2, 4}};
  EXPECT_TRUE(cover({top, {{2, 0}, {2, 1}}, {{2, 1}, {2, 3}}}));
  EXPECT_FALSE(cover({top, {{2, 0}, {2, 1}}}));
  EXPECT_FALSE(cover({top, top}));
  EXPECT_FALSE(cover({top, {{0, 0}, {4, 2}}}));
}

}  // namespace
}  // namespace lockstep::test
