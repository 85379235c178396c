// GPT-2, with the tensor names and layouts of Hugging Face's openai-community/gpt2.
#pragma once

#include <lockstep/lockstep.h>

#include <fstream>
#include <string>
#include <vector>

namespace gpt2 {

using namespace lockstep;

/// A linear layer whose weight is [in, out], as GPT-2 stores it.
struct Projection {
  nn::Parameter weight, bias;

  Projection(int64_t in, int64_t out) : weight(zeros({in, out})), bias(zeros({out})) {}
  void visit(nn::Visitor& v) {
    v("weight", weight);
    v("bias", bias);
  }
  Tensor operator()(const Tensor& x) const { return linear(x, weight.t(), bias); }
};

struct Block {
  int64_t width, heads;
  nn::LayerNorm norm1{width}, norm2{width};
  Projection qkv{width, 3 * width}, merge{width, width}, up{width, 4 * width}, down{4 * width, width};
  nn::Dropout drop{0.1};

  Block(int64_t width, int64_t heads) : width(width), heads(heads) {}
  void visit(nn::Visitor& v) {
    v("ln_1", norm1);
    v("attn.c_attn", qkv);
    v("attn.c_proj", merge);
    v("ln_2", norm2);
    v("mlp.c_fc", up);
    v("mlp.c_proj", down);
    v("drop", drop);
  }
  Tensor operator()(const Tensor& input) const {
    const AttentionOptions options{.dropout_p = drop.training ? drop.p : 0, .is_causal = true};
    const Tensor x = input + drop(merge(packed_self_attention(qkv(norm1(input)), heads, options)));
    return x + drop(down(gelu(up(norm2(x)), GeluApproximation::Tanh)));
  }
};

struct Model {
  nn::Embedding tokens, positions;
  nn::Sequential blocks;
  nn::LayerNorm norm;
  nn::Dropout drop{0.1};

  Model(int64_t vocab, int64_t context, int64_t width, int64_t heads, int64_t layers)
      : tokens(vocab, width), positions(context, width), norm(width) {
    for (int64_t i = 0; i < layers; ++i) blocks.push_back(Block{width, heads});
  }
  void visit(nn::Visitor& v) {
    v("wte", tokens);
    v("wpe", positions);
    v("h", blocks);
    v("ln_f", norm);
    v("drop", drop);
  }
  /// From ids [batch, time] to the input of the head, whose weight is the token table.
  Tensor features(const Tensor& ids) const {
    return norm(blocks(drop(tokens(ids) + positions.weight.narrow(0, 0, ids.size(1)))));
  }
  Tensor operator()(const Tensor& ids) const { return linear(features(ids), tokens.weight); }
};

/// The one size that the weights do not show.
inline int64_t read_head_count(const std::string& path) {
  std::ifstream config{path};
  int64_t heads = 0;
  char colon = 0;
  for (std::string word; std::getline(config, word, '"');) {
    if (word == "n_head" && config >> colon >> heads && heads > 0) return heads;
  }
  throw InputError(path + " is missing, or has no n_head.");
}

/// Reads config.json and model.safetensors from a folder.
inline Model load(const std::string& folder) {
  const int64_t heads = read_head_count(folder + "/config.json");
  nn::NamedTensors weights;
  int64_t layers = 0;
  for (const auto& [name, tensor] : nn::load_safetensors(folder + "/model.safetensors")) {
    // Some files have a prefix, and constant masks or a copy of the token table beside the weights.
    if (name.ends_with(".attn.bias") || name.ends_with(".masked_bias") || name == "lm_head.weight") continue;
    weights.add(name.starts_with("transformer.") ? name.substr(name.find('.') + 1) : name, tensor);
    if (name.ends_with(".ln_1.weight")) ++layers;
  }
  const Tensor& table = weights.at("wte.weight");
  Model model{table.size(0), weights.at("wpe.weight").size(0), table.size(1), heads, layers};
  nn::load_state_dict(model, weights);
  return model;
}

}  // namespace gpt2
