// A bidirectional LSTM that tags each word of sentences of different lengths.
//   lockstep run -n 2 -- ./tagger
// The sentences are random. A word's tag says whether it is above its left neighbour, its right one, both or
// neither, so the model needs both directions, and must know where each sentence ends.
#include <lockstep/lockstep.h>

#include <iostream>
#include <random>

using namespace lockstep;

constexpr int64_t kWords = 6, kTags = 4, kLongest = 12, kBatch = 32, kSteps = 200;
constexpr int64_t kNoTag = -100;  // what cross_entropy ignores

struct Sentences {
  Tensor words, tags;  // [sentences, kLongest], padded
  std::vector<int64_t> lengths;
  int64_t word_count = 0;
};

// A sentence depends only on its number, so a batch is the same however many ranks share it.
Sentences make_sentences(int64_t first, int64_t count) {
  Sentences batch;
  std::vector<int64_t> words(count * kLongest, 0), tags(count * kLongest, kNoTag);
  for (int64_t row = 0; row < count; ++row) {
    std::mt19937 random(first + row);
    const int64_t length = 1 + random() % kLongest;
    int64_t* word = &words[row * kLongest];
    for (int64_t i = 0; i < length; ++i) word[i] = random() % kWords;
    for (int64_t i = 0; i < length; ++i) {
      const bool above_left = i > 0 && word[i] > word[i - 1];
      const bool above_right = i + 1 < length && word[i] > word[i + 1];
      tags[row * kLongest + i] = (above_left ? 1 : 0) + (above_right ? 2 : 0);
    }
    batch.lengths.push_back(length);
    batch.word_count += length;
  }
  batch.words = tensor(words).view({count, kLongest});
  batch.tags = tensor(tags).view({count, kLongest});
  return batch;
}

struct Tagger {
  nn::Embedding embedding{kWords, 8};
  nn::LSTM lstm{8, 24, {.batch_first = true, .bidirectional = true}};
  nn::Linear head{2 * 24, kTags};

  void visit(nn::Visitor& v) {
    v("embedding", embedding);
    v("lstm", lstm);
    v("head", head);
  }
  // The lengths need no sorting or packing. The backward direction starts at each sentence's own end.
  Tensor operator()(const Sentences& batch) const {
    return head(lstm(embedding(batch.words), {.lengths = batch.lengths}).output);
  }
};

int main() {
  const dist::Group world = dist::init();
  Tagger model;
  dist::DistributedDataParallel ddp{model, world};
  optim::Adam optimizer{nn::parameters(model), {.lr = 0.02}};
  const dist::Range mine = dist::part_of(kBatch, world.size(), world.rank());

  for (int64_t step = 0; step < kSteps; ++step) {
    const Sentences batch = make_sentences(step * kBatch + mine.begin, mine.size());
    optimizer.zero_grad();
    // The ranks hold different numbers of words. Weighting by them gives the gradient of one process.
    ddp.backward(cross_entropy(model(batch).flatten(0, 1), batch.tags.flatten()), batch.word_count);
    optimizer.step();
  }

  NoGradGuard no_grad;
  const dist::Range part = dist::part_of(500, world.size(), world.rank());
  const Sentences unseen = make_sentences(kSteps * kBatch + part.begin, part.size());
  dist::Mean correct;
  correct.add(masked_select(model(unseen).argmax(2) == unseen.tags, unseen.tags != kNoTag));
  correct = correct.across(world);
  if (world.rank() == 0)
    std::cout << "accuracy " << correct.value() << " on " << correct.count() << " words\n";
  return correct.value() > 0.95 ? 0 : 1;
}
