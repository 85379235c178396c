// A word model with two ideas from AWD-LSTM (Merity, Keskar and Socher, 2017): dropout on the recurrent
// weights, and one matrix for both the embedding and the output layer.
//   lockstep run -n 2 -- ./weight_dropped_words [TEXT_FILE [STEPS]]
// With no file, it learns sentences from a toy grammar. It fails unless it is twice as good as
// guessing by frequency.
#include <lockstep/lockstep.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <random>

using namespace lockstep;

constexpr int64_t kWidth = 32, kRows = 12, kLength = 16, kSeed = 1;

struct WordModel {
  nn::Embedding embedding;
  nn::Dropout dropout{0.1};
  nn::LSTM lstm{kWidth, kWidth, {.batch_first = true}};
  nn::Linear head;

  explicit WordModel(int64_t vocabulary) : embedding{vocabulary, kWidth}, head{kWidth, vocabulary} {
    embedding.weight.data().uniform_(-0.1, 0.1);
    nn::tie(head.weight, embedding.weight);
  }
  void visit(nn::Visitor& v) {
    v("embedding", embedding);
    v("dropout", dropout);
    v("lstm", lstm);
    v("head", head);
  }
  // The loss of predicting each next word of `text` [rows, length + 1]. It advances `state`.
  Tensor operator()(const Tensor& text, nn::RNNState& state) const {
    // weight_drop gives a copy with masked weights for this one call. The gradient reaches the real ones.
    const auto [output, next] =
        nn::weight_drop(lstm, 0.3)(dropout(embedding(text.slice(1, 0, -1))), {.state = state});
    state = next.detach();
    return cross_entropy(head(dropout(output)).flatten(0, 1), text.slice(1, 1).flatten());
  }
};

std::vector<std::string> toy_text() {
  const std::vector<std::vector<std::string>> grammar{
      {"the", "a"}, {"cat", "dog", "owl"}, {"sees", "hears", "follows"},
      {"the", "a"}, {"mouse", "fox"},      {"."}};
  std::mt19937 random;
  std::vector<std::string> words(6000);
  for (size_t i = 0; i < words.size(); ++i) {
    const auto& choices = grammar[i % grammar.size()];
    words[i] = choices[random() % choices.size()];
  }
  return words;
}

std::vector<std::string> read_words(const char* path) {
  std::ifstream file{path};
  return {std::istream_iterator<std::string>{file}, {}};
}

int main(int argc, char** argv) {
  const dist::Group world = dist::init();
  const int64_t steps = argc > 2 ? std::stoll(argv[2]) : 100;
  std::map<std::string, int64_t> id_of;
  std::vector<int64_t> ids;
  for (const std::string& word : argc > 1 ? read_words(argv[1]) : toy_text()) {
    ids.push_back(id_of.emplace(word, id_of.size()).first->second);
  }
  const int64_t columns = std::ssize(ids) / kRows, held_out = 4 * kLength;
  if (columns < 2 * held_out) world.abort("the text is missing, or has under 1,536 words.");

  // The text is cut into rows, and each rank keeps some. The last columns are for validation.
  const dist::Range mine = dist::part_of(kRows, world.size(), world.rank());
  const Tensor all = tensor(ids);
  const Tensor rows = all.slice(0, 0, kRows * columns).view({kRows, columns}).slice(0, mine.begin, mine.end);
  const int64_t steps_per_epoch = (columns - held_out - 1) / kLength;

  WordModel model{std::ssize(id_of)};
  dist::DistributedDataParallel ddp{model, world};
  optim::AdamW optimizer{nn::parameters(model), {.lr = 0.02}};
  nn::RNNState state;
  for (int64_t step = 0; step < steps; ++step) {
    // Masks are keyed by step and global row, so the result does not depend on the number of ranks.
    const RandomScope masks{kSeed, step, mine.begin};
    const int64_t column = step % steps_per_epoch * kLength;
    if (column == 0) state = {};
    optimizer.zero_grad();
    ddp.backward(model(rows.narrow(1, column, kLength + 1), state), mine.size());
    optim::clip_grad_norm_(nn::parameters(model), 0.25);
    optimizer.step();
  }

  NoGradGuard no_grad;
  nn::eval(model);
  state = {};
  dist::Mean loss;
  loss.add(model(rows.slice(1, -held_out), state).item<double>(), mine.size());
  const double perplexity = std::exp(loss.across(world).value());
  const Tensor frequency = zeros({std::ssize(id_of)}).index_add_(0, all, ones(all.sizes())) / all.numel();
  const double guessing = (-frequency * frequency.log()).sum().exp().item<double>();
  if (world.rank() == 0)
    std::cout << "perplexity " << perplexity << ", and by frequency " << guessing << '\n';
  return perplexity < guessing / 2 ? 0 : 1;
}
