// Source of google_benchmark.json: run with --benchmark_min_time=0.002s --benchmark_repetitions=2
#include <benchmark/benchmark.h>
#include <chrono>
#include <thread>

static void sleep_for(benchmark::State& state) {
  if (state.range(0) == 0) state.SkipWithError("duration is 0");
  if (state.range(0) == 9) state.SkipWithMessage("duration is 9");
  for (auto _ : state) std::this_thread::sleep_for(std::chrono::milliseconds(state.range(0)));
  state.SetComplexityN(state.range(0));
}
BENCHMARK(sleep_for)->Name("nano")->Arg(1)->Arg(2)->Iterations(2)->Complexity();
BENCHMARK(sleep_for)->Name("micro")->Args({1, 7})->ArgNames({"ms", "k"})->Unit(benchmark::kMicrosecond)->UseRealTime();
BENCHMARK(sleep_for)->Name("milli/case")->Arg(1)->Threads(2)->Iterations(2)->Unit(benchmark::kMillisecond);
BENCHMARK(sleep_for)->Name("second")->Arg(1)->Iterations(2)->Unit(benchmark::kSecond);
BENCHMARK(sleep_for)->Name("failed")->Arg(0)->Arg(9);
BENCHMARK_MAIN();
