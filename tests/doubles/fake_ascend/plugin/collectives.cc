// The HCCL hooks of paddle-custom-npu, between processes of one machine. A message is a temporary file.
// A transfer holds up its stream until the peers have done their part. Grouping changes nothing, there as here, so two
// ranks that both send first on one stream deadlock.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <random>

#include "../cann/tensor.h"
#include "hooks.h"

using namespace fake;

namespace {

using Bytes = std::vector<uint8_t>;
using Clock = std::chrono::steady_clock;
constexpr size_t kIdSize = 512;

struct Communicator {
  std::string prefix;  // of its files
  size_t rank, size;
  std::vector<int64_t> sent, received;  // messages so far, by peer

  std::string path(size_t from, size_t to, int64_t number) const {
    return format("%s-%zu-%zu-%ld", prefix.c_str(), from, to, number);
  }
};

Communicator& as_communicator(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }

Tensor buffer(void* data, size_t count, C_DataType type) {
  // Only reductions read the elements, so any type of the same size will do for the others.
  int dtype = type == FLOAT32                    ? kFloat32
              : type == FLOAT16                  ? kFloat16
              : type == BFLOAT16                 ? kBfloat16
              : type == INT32                    ? kInt32
              : type == INT64 || type == FLOAT64 ? kInt64
                                                 : kUint8;
  REQUIRE(dtype != kUint8 || type == INT8 || type == UINT8 || type == BOOL, "HCCL lacks Paddle's data type %d", type);
  Tensor tensor = {"a transfer's buffer", dtype, {int64_t(count)}, {1}, static_cast<uint8_t*>(data), nullptr};
  if (count) tensor.block = live_block(data, tensor.bytes(), tensor.name);
  return tensor;
}

Tensor part(Tensor whole, size_t index, size_t parts) {
  whole.shape[0] /= parts;
  whole.data += index * whole.bytes();
  return whole;
}

// One rank's share of a transfer: what it sends to whom, whom it hears from, and what it does with their messages.
class Transfer {
 public:
  Transfer(const char* name, C_CCLComm handle, const Tensor& piece)
      : name(name), communicator(as_communicator(handle)), size(piece.bytes()) {}

  Transfer& send(size_t peer, const Tensor& piece) {
    REQUIRE(peer < communicator.size, "there is no rank %zu", peer);
    outgoing.push_back({communicator.path(communicator.rank, peer, communicator.sent[peer]++), piece});
    if (piece.block) buffers.push_back(piece.block);
    return *this;
  }

  Transfer& receive(size_t peer) {
    REQUIRE(peer < communicator.size, "there is no rank %zu", peer);
    incoming.push_back(communicator.path(peer, communicator.rank, communicator.received[peer]++));
    return *this;
  }

  // `combine` turns the messages into the contents of `target`.
  void start(C_Stream stream, const Tensor& target, std::function<void(const std::vector<Bytes>&)> combine) {
    if (target.block) buffers.push_back(target.block);
    enqueue_transfer(known_stream(stream), name, buffers, [self = *this, combine]() mutable {
      if (!self.step()) return false;
      if (!self.incoming.empty()) combine(self.messages);
      return true;
    });
  }

 private:
  bool step() {
    if (started == Clock::time_point()) post();
    while (messages.size() < incoming.size() && collect(incoming[messages.size()])) continue;
    bool done = messages.size() == incoming.size();
    for (auto& [path, piece] : outgoing) done = done && !std::ifstream(path);
    const char* seconds = std::getenv("HCCL_EXEC_TIMEOUT");
    if (done || Clock::now() - started < std::chrono::seconds(seconds ? std::atoi(seconds) : 120)) return done;
    for (auto& [path, piece] : outgoing) std::remove(path.c_str());
    throw Refusal{kDeviceFault, "timed out: a peer never made the matching call, or made another one first"};
  }

  void post() {
    started = Clock::now();
    for (auto& [path, piece] : outgoing) {
      std::ofstream file(path + ".part", std::ios::binary);
      (file << name << ' ' << size << ' ').write(reinterpret_cast<const char*>(piece.data), size).flush();
      REQUIRE(file && std::rename((path + ".part").c_str(), path.c_str()) == 0, "cannot write %s", path.c_str());
    }
  }

  bool collect(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return false;
    std::remove(path.c_str());
    std::string their_name;
    size_t their_size;
    (file >> their_name >> their_size).ignore();
    REQUIRE(their_name == name && their_size == size, "expected %zu bytes, but a peer's %s has %zu", size,
            their_name.c_str(), their_size);
    file.read(reinterpret_cast<char*>(messages.emplace_back(size).data()), size);
    return true;
  }

  std::string name;
  Communicator& communicator;
  size_t size;  // of each message
  std::vector<std::pair<std::string, Tensor>> outgoing;
  std::vector<std::string> incoming;
  std::vector<Bytes> messages;
  Blocks buffers;
  Clock::time_point started;
};

auto concatenate_into(const Tensor& target) {
  return [target](const std::vector<Bytes>& messages) {
    for (size_t i = 0; i < messages.size(); ++i) part(target, i, messages.size()).write_bytes(messages[i]);
  };
}

template <typename Number>
void fold(Number* total, const Number* next, int64_t count, C_CCLReduceOp op) {
  for (int64_t i = 0; i < count; ++i) {
    Number a = total[i], b = next[i];
    total[i] = op == SUM ? a + b : op == PRODUCT ? a * b : op == MAX ? std::max(a, b) : std::min(a, b);
  }
}

// Each step rounds to the buffers' type, so a long half-precision sum drifts as it would on the wire.
void reduce(const Tensor& total, Bytes next, C_CCLReduceOp op) {
  auto fold_as = [&](auto zero) {
    using Number = decltype(zero);
    fold(reinterpret_cast<Number*>(total.data), reinterpret_cast<Number*>(next.data()), total.count(), op);
  };
  if (total.dtype == kUint8) return fold_as(int8_t{});
  if (total.dtype == kInt32) return fold_as(int32_t{});
  if (total.dtype == kInt64) return fold_as(int64_t{});
  Tensor other = total;
  other.data = next.data();
  Floats values = total.read();
  fold(values.data(), other.read().data(), total.count(), op);
  total.write(values);
}

auto reduce_into(const Tensor& target, C_DataType type, C_CCLReduceOp op) {
  REQUIRE(op != AVG, "paddle-custom-npu has no averaging reduction");
  REQUIRE(type != FLOAT64 && type != UINT8 && type != BOOL, "HCCL doesn't reduce float64, uint8 or bool");
  return [=](const std::vector<Bytes>& messages) {
    target.write_bytes(messages[0]);
    for (size_t i = 1; i < messages.size(); ++i) reduce(target, messages[i], op);
  };
}

// Every rank sends to every rank, itself included: all of `source`, or each its own part.
Transfer exchange(const char* name, C_CCLComm comm, const Tensor& source, bool in_parts) {
  size_t ranks = as_communicator(comm).size;
  Transfer transfer(name, comm, in_parts ? part(source, 0, ranks) : source);
  for (size_t peer = 0; peer < ranks; ++peer) {
    transfer.send(peer, in_parts ? part(source, peer, ranks) : source).receive(peer);
  }
  return transfer;
}

void add_communicators(C_DeviceInterface& hooks) {
  hooks.xccl_get_unique_id_size = [](size_t* size) { return *size = kIdSize, C_SUCCESS; };
  hooks.xccl_get_unique_id = [](C_CCLRootId* id) {
    const char* folder = std::getenv("TMPDIR");
    std::random_device random;
    std::snprintf(static_cast<char*>(id->data), id->sz, "%s/fake-hccl-%x%x", folder ? folder : "/tmp", random(),
                  random());
    return C_SUCCESS;
  };
  hooks.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    *comm = reinterpret_cast<C_CCLComm>(
        new Communicator{static_cast<char*>(id->data), rank, ranks, Ints(ranks), Ints(ranks)});
    return C_SUCCESS;
  };
  hooks.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };  // a queued transfer may still use it
  hooks.xccl_get_comm_name = [](C_CCLComm, char* name) { return std::strcpy(name, "fake-hccl"), C_SUCCESS; };
  hooks.xccl_group_start = hooks.xccl_group_end = [] { return C_SUCCESS; };
}

void add_rooted(C_DeviceInterface& hooks) {
  hooks.xccl_send = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream stream) {
    return hook([&] {
      Tensor source = buffer(data, count, type);
      Transfer("send/recv", comm, source).send(peer, source).start(stream, {}, nullptr);
    });
  };
  hooks.xccl_recv = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream stream) {
    return hook([&] {
      Tensor target = buffer(data, count, type);
      Transfer("send/recv", comm, target).receive(peer).start(stream, target, concatenate_into(target));
    });
  };
  hooks.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
    return hook([&] {
      Tensor tensor = buffer(data, count, type);
      exchange("broadcast", comm, tensor, false).start(stream, tensor, [=](const std::vector<Bytes>& messages) {
        tensor.write_bytes(messages.at(root));
      });
    });
  };
  hooks.xccl_reduce = [](void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, size_t root,
                         C_CCLComm comm, C_Stream stream) {
    return hook([&] {
      Tensor target = buffer(to, as_communicator(comm).rank == root ? count : 0, type);
      exchange("reduce", comm, buffer(from, count, type), false).start(stream, target, reduce_into(target, type, op));
    });
  };
}

}  // namespace

void add_collectives(C_DeviceInterface& hooks) {
  add_communicators(hooks);
  add_rooted(hooks);
  hooks.xccl_all_gather = [](void* from, void* to, size_t count, C_DataType type, C_CCLComm comm, C_Stream stream) {
    return hook([&] {
      Tensor target = buffer(to, count * as_communicator(comm).size, type);
      exchange("all_gather", comm, buffer(from, count, type), false).start(stream, target, concatenate_into(target));
    });
  };
  hooks.xccl_all_reduce = [](void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                             C_Stream stream) {
    return hook([&] {
      Tensor target = buffer(to, count, type);
      exchange("all_reduce", comm, buffer(from, count, type), false)
          .start(stream, target, reduce_into(target, type, op));
    });
  };
  hooks.xccl_reduce_scatter = [](void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                                 C_Stream stream) {
    return hook([&] {
      Tensor source = buffer(from, count * as_communicator(comm).size, type), target = buffer(to, count, type);
      exchange("reduce_scatter", comm, source, true).start(stream, target, reduce_into(target, type, op));
    });
  };
}
