// A surrogate model, trained inside a running MPI simulation on a sub-communicator.
//   mpirun -n 3 ./surrogate
// Every rank simulates part of a ring on which a substance diffuses and reacts. The even ranks also learn to
// predict a cell's change from its neighbourhood, reading the simulation's memory in place.
#include <lockstep/dist/mpi.h>
#include <lockstep/lockstep.h>

#include <iostream>
#include <optional>
#include <random>

using namespace lockstep;

constexpr int kCells = 128, kSteps = 400;

// The simulation owns MPI, and knows nothing of Lockstep.
struct Simulation {
  int rank, ranks;
  std::vector<float> u = std::vector<float>(kCells + 2);  // with a neighbour's cell at each end
  std::vector<float> change = std::vector<float>(kCells);
  std::mt19937 random{static_cast<unsigned>(rank)};

  void stir() {
    for (float& cell : u) cell = std::uniform_real_distribution<float>{-1, 1}(random);
  }
  void compute_change() {
    const int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    MPI_Sendrecv(&u[1], 1, MPI_FLOAT, left, 0, &u[kCells + 1], 1, MPI_FLOAT, right, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Sendrecv(&u[kCells], 1, MPI_FLOAT, right, 0, &u[0], 1, MPI_FLOAT, left, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 1; i <= kCells; ++i) {
      change[i - 1] = 0.2F * (u[i - 1] - 2 * u[i] + u[i + 1]) + 0.3F * u[i] * (1 - u[i] * u[i]);
    }
  }
  void advance() {
    for (int i = 1; i <= kCells; ++i) u[i] += change[i - 1];
  }
};

struct Surrogate {
  nn::Linear hidden{3, 32};
  nn::Linear output{32, 1};

  void visit(nn::Visitor& v) {
    v("hidden", hidden);
    v("output", output);
  }
  Tensor operator()(const Tensor& neighbourhoods) const { return output(gelu(hidden(neighbourhoods))); }
};

struct Learner {
  dist::Group group;
  Surrogate model{};
  dist::DistributedDataParallel ddp{model, group};
  optim::Adam optimizer{nn::parameters(model), {.lr = 0.01}};
  dist::Mean error{}, signal{};

  // Each state is new to the model, so its loss before the update is a fair score.
  void observe(Simulation& simulation, bool score) {
    // Row i is cells i to i + 2. Neither tensor copies anything.
    const Tensor inputs = from_blob(simulation.u.data(), {kCells, 3}, {.strides = Shape{1, 1}});
    const Tensor targets = from_blob(simulation.change.data(), {kCells, 1});
    const Tensor loss = mse_loss(model(inputs), targets);
    optimizer.zero_grad();
    ddp.backward(loss, kCells);
    optimizer.step();
    if (score) {
      error.add(loss);
      signal.add(targets.square());
    }
  }
  bool report() const {
    const double unexplained = error.across(group).value() / signal.across(group).value();
    if (group.rank() == 0)
      std::cout << "the surrogate explains " << 100 * (1 - unexplained) << "% of the change\n";
    return unexplained < 0.05;
  }
};

int main(int argc, char** argv) {
  int provided = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  Simulation simulation{rank, ranks};

  MPI_Comm learners = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2 == 0 ? 0 : MPI_UNDEFINED, rank, &learners);
  std::optional<Learner> learner;
  if (learners != MPI_COMM_NULL) {
    learner.emplace(Learner{dist::adopt(learners)});
    MPI_Comm_free(&learners);  // Lockstep has its own duplicate.
  }

  for (int step = 0; step < kSteps; ++step) {
    if (step % 5 == 0) simulation.stir();
    simulation.compute_change();
    if (learner) learner->observe(simulation, step >= kSteps - 50);
    simulation.advance();
  }

  const bool learned = !learner || learner->report();
  learner.reset();
  MPI_Finalize();
  return learned ? 0 : 1;
}
