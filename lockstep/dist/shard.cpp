#include "lockstep/dist/shard.h"

#include "lockstep/dist/communicator.h"
#include "lockstep/dist/exchange.h"
#include "lockstep/dist/staging.h"
#include "lockstep/kernels/check.h"
#include "lockstep/nn/optim/sharding.h"

namespace lockstep::dist {
namespace {

class GroupSharding final : public optim::Sharding {
 public:
  explicit GroupSharding(Group group) : group_(std::move(group)) {}

  Range owned(int64_t numel) const override {
    const dist::Range part = part_of(numel, group_.size(), group_.rank());
    return {part.begin, part.end};
  }

  void complete(const std::vector<Tensor>& tensors) const override {
    std::string layout;
    for (const Tensor& tensor : tensors) layout += text("{} {};", tensor.dtype(), tensor.numel());
    const auto operation = std::make_shared<Operation>(
        "sharded optimizer",
        text("{} tensors, layout {:x}", tensors.size(), std::hash<std::string>{}(layout)));
    Communicator& communicator = Communicator::of(group_);
    for (const Tensor& tensor : tensors) {
      std::vector<int64_t> bounds{0};
      for (int rank = 0; rank < group_.size(); ++rank) {
        bounds.push_back(part_of(tensor.numel(), group_.size(), rank).end * size_of(tensor.dtype()));
      }
      std::byte* bytes = stage_output(*operation, tensor.detach(), tensor.dtype(), Access::Update);
      operation->then(spread_bytes(communicator, bytes, std::move(bounds)));
    }
    communicator.start(operation).wait();
  }

 private:
  Group group_;
};

}  // namespace

void shard(optim::Optimizer& optimizer, const Group& group) {
  if (group.size() > 1) optim::Sharding::apply(optimizer, std::make_shared<GroupSharding>(group));
}

}  // namespace lockstep::dist
