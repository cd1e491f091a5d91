// A vector core's side of the pipeline that workspace.h draws.
#pragma once

#include "backward.h"
#include "deltas.h"
#include "forward.h"

namespace flashmask {

// `Stages` is ForwardSweep or a BackwardSweep.
template <class Stages>
AICORE inline void run_sweep(Stages& stages, uint64_t schedule, int32_t group) {
  StepReader leading(schedule, group);
  StepReader lagging(schedule, group);
  for (int32_t turn = 0; turn < leading.count() + kLag; ++turn) {
    if (turn < leading.count()) {
      const Step step = leading.next();
      await_signal(kScoresReady);
      if (step.tiles == 4) {
        stages.template compute_weights<4>(step);
      } else if (step.tiles == 2) {
        stages.template compute_weights<2>(step);
      } else {
        stages.template compute_weights<1>(step);
      }
      send_signal<PIPE_MTE3>(kWeightsReady);
    }
    if (turn >= kLag) {
      await_signal(kProductsReady);
      stages.update_totals(lagging.next());
    }
  }
}

AICORE inline void run_vector_core(const LaunchArgs& args, int32_t group, int32_t half_of_strip) {
  VectorUnit unit;
  unit.open();
  if (args.stage == kForwardStage) {
    ForwardSweep forward(args, group, half_of_strip, unit);
    run_sweep(forward, args.by_queries.schedule, group);
  } else if (args.stage == kDeltaStage) {
    Deltas(args, unit).run(2 * group + half_of_strip, 2 * args.groups);
  } else {
    BackwardSweep<Sweep::kKeyGradients> key_gradients(args, group, half_of_strip, unit);
    run_sweep(key_gradients, args.by_keys.schedule, group);
    BackwardSweep<Sweep::kQueryGradient> query_gradient(args, group, half_of_strip, unit);
    run_sweep(query_gradient, args.by_queries.schedule, group);
  }
  unit.close();
}

}  // namespace flashmask
