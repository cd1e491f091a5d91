// Replays a group's trace as the chip would run it: pipes and cores overlap as far as the flags allow.
//
// It gives two things. The timeline adds up the cost model's cycles. The race check keeps a vector clock for each
// pipe, and reports two accesses to the same bytes, at least one a write, that no chain of flags puts in order.
// Huawei's simulator runs each instruction at once, so only this can notice a missing flag.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>

#include "trace.h"

namespace stand_in {

// Returns the name of the wait or the barrier that an event is, or "" if it is neither.
inline std::string name_of_wait(int core, const Event& event) {
  const std::string kind = core == kCube ? "cube " : "vector ";
  const std::string id = std::to_string(event.id);
  if (event.kind == Event::kAwaitSignal) return kind + "signal " + id;
  if (event.kind == Event::kBarrier) return kind + "barrier " + kPipeNames[event.pipe];
  if (event.kind != Event::kWaitFlag) return "";
  return kind + kPipeNames[event.pipe] + ">" + kPipeNames[event.waiting_pipe] + " " + id;
}

class Replay {
 public:
  // The wait or barrier that is named `dropped` orders nothing, as if the kernel had left it out.
  explicit Replay(const GroupTrace& trace, std::string dropped = "") : dropped_(std::move(dropped)) {
    std::array<size_t, kCoreCount> next{};
    for (bool moved = true; moved;) {
      moved = false;
      for (int core = 0; core < kCoreCount; ++core) {
        for (; next[core] < trace[core].size() && play(core, trace[core][next[core]]); ++next[core]) moved = true;
      }
    }
    for (int core = 0; core < kCoreCount; ++core) {
      if (next[core] < trace[core].size()) complain("deadlock: " + name_of_wait(core, trace[core][next[core]]));
    }
    for (const auto& [name, flag] : flags_) {
      if (flag.is_set) complain("a flag is still set at the end");
    }
    for (const auto& [name, signals] : signals_) {
      if (!signals.empty()) complain("a signal is still pending at the end");
    }
  }

  // The first race, or "".
  const std::string& race() const { return race_; }

  // The first race or other fault, or "".
  const std::string& problem() const { return race_.empty() ? fault_ : race_; }

  int64_t busy_cycles(int core, int pipe) const { return pipes_[core * kPipeCount + pipe].busy; }

  int64_t cycles() const {
    int64_t last = 0;
    for (const PipeState& pipe : pipes_) last = std::max(last, pipe.known.time);
    return last;
  }

 private:
  static constexpr int kPipes = int{kCoreCount} * kPipeCount;
  static constexpr size_t kMostPendingSignals = 15;

  // A point in the run: its cycle, and for each pipe how many of its events are sure to be over by then.
  struct Moment {
    int64_t time = 0;
    std::array<int, kPipes> finished{};

    void follow(const Moment& earlier) {
      time = std::max(time, earlier.time);
      for (int pipe = 0; pipe < kPipes; ++pipe) finished[pipe] = std::max(finished[pipe], earlier.finished[pipe]);
    }
  };

  struct PipeState {
    Moment known;  // When its next event begins.
    int issued = 0;
    int64_t busy = 0;
  };

  struct Flag {
    bool is_set = false;
    Moment set_at;
    int last_wait = 0;  // Its number among the waiting pipe's events.
  };

  struct Use {
    int number = 0;
    const char* source = "";
  };

  struct History {
    Region region;
    std::map<std::pair<int, bool>, Use> last;  // For each pipe, its last read and its last write.
  };

  void complain(const std::string& message) {
    if (fault_.empty()) fault_ = message;
  }

  // The moment at which a pipe has finished all that it was given.
  Moment drained(int pipe) const {
    Moment moment = pipes_[pipe].known;
    moment.finished[pipe] = pipes_[pipe].issued;
    return moment;
  }

  // Returns false if the core must wait for another one first.
  bool play(int core, const Event& event) {
    const bool orders = dropped_.empty() || name_of_wait(core, event) != dropped_;
    switch (event.kind) {
      case Event::kInstruction: run_instruction(core, event); break;
      case Event::kSetFlag: set(core, event); break;
      case Event::kWaitFlag: wait(core, event, orders); break;
      case Event::kBarrier: if (orders) barrier(core, event.pipe); break;
      case Event::kSendSignal: send(core, event); break;
      case Event::kAwaitSignal: return receive(core, event, orders);
    }
    return true;
  }

  void run_instruction(int core, const Event& event) {
    const int pipe = core * kPipeCount + event.pipe;
    for (const Access& access : event.accesses) check(core, pipe, access, event.source);
    PipeState& state = pipes_[pipe];
    ++state.issued;
    state.known.time += event.cycles;
    state.busy += event.cycles;
    for (const Access& access : event.accesses) {
      History& history = histories(core, access.region)[access.region.key()];
      history.region = access.region;
      history.last[{pipe, access.writes}] = Use{state.issued, event.source};
    }
  }

  std::map<std::array<uint64_t, 4>, History>& histories(int core, const Region& region) {
    return histories_[region.memory == kGlobal ? 0 : core][region.memory];
  }

  void check(int core, int pipe, const Access& access, const char* source) {
    const Region& region = access.region;
    if (region.memory != kGlobal) {
      const uint64_t alignment = region.memory == kUb ? 32 : 512;
      if (region.begin % alignment != 0) complain(std::string(source) + " has a misaligned tile");
      if (region.end() > kMemoryKiB[region.memory] * 1024) complain(std::string(source) + " overruns on-chip memory");
    }
    if (!race_.empty()) return;
    for (const auto& [key, history] : histories(core, region)) {
      if (!region.overlaps(history.region)) continue;
      for (const auto& [user, use] : history.last) {
        const bool is_ordered = pipes_[pipe].known.finished[user.first] >= use.number;
        if (!is_ordered && (access.writes || user.second)) race_ = std::string(source) + " races with " + use.source;
      }
    }
  }

  Flag& flag_of(int core, const Event& event) { return flags_[{core, event.pipe, event.waiting_pipe, event.id}]; }

  void set(int core, const Event& event) {
    Flag& flag = flag_of(core, event);
    flag.set_at = drained(core * kPipeCount + event.pipe);
    // A flag is one bit, so the last wait for it must be sure to be over.
    const bool was_cleared = flag.set_at.finished[core * kPipeCount + event.waiting_pipe] >= flag.last_wait;
    if (flag.is_set || !was_cleared) complain(std::string("a flag of ") + kPipeNames[event.pipe] + " may be set twice");
    flag.is_set = true;
  }

  void wait(int core, const Event& event, bool orders) {
    Flag& flag = flag_of(core, event);
    PipeState& waiting = pipes_[core * kPipeCount + event.waiting_pipe];
    if (!flag.is_set) complain("deadlock: " + name_of_wait(core, event));
    if (orders) waiting.known.follow(flag.set_at);
    flag.is_set = false;
    flag.last_wait = ++waiting.issued;
  }

  void barrier(int core, int pipe) {
    if (pipe != kAllPipes) {
      pipes_[core * kPipeCount + pipe].known = drained(core * kPipeCount + pipe);
      return;
    }
    for (int each = 0; each < kPipeCount; ++each) hold_back(core, drained(core * kPipeCount + each));
  }

  // Makes all of a core's later events follow a moment.
  void hold_back(int core, const Moment& moment) {
    for (int pipe = 0; pipe < kPipeCount; ++pipe) pipes_[core * kPipeCount + pipe].known.follow(moment);
  }

  static std::vector<int> partners(int core) {
    return core == kCube ? std::vector<int>{kFirstVector, kSecondVector} : std::vector<int>{kCube};
  }

  void send(int core, const Event& event) {
    for (const int partner : partners(core)) {
      auto& pending = signals_[{core, partner, event.id}];
      pending.push_back(drained(core * kPipeCount + event.pipe));
      if (pending.size() > kMostPendingSignals) complain("a signal's counter may overflow");
    }
  }

  bool receive(int core, const Event& event, bool orders) {
    for (const int partner : partners(core)) {
      if (signals_[{partner, core, event.id}].empty()) return false;
    }
    for (const int partner : partners(core)) {
      auto& pending = signals_[{partner, core, event.id}];
      if (orders) hold_back(core, pending.front());
      pending.pop_front();
    }
    return true;
  }

  std::string dropped_;
  std::string race_;
  std::string fault_;
  std::array<PipeState, kPipes> pipes_{};
  std::map<std::array<int, 4>, Flag> flags_;
  std::map<std::array<int, 3>, std::deque<Moment>> signals_;
  std::map<std::array<uint64_t, 4>, History> histories_[kCoreCount][kMemoryCount];
};

}  // namespace stand_in
