// The module forerun.backends.cpu._native. Array shapes are checked here, and contents by the
// callee.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <cstring>

#include "draw.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun;

namespace {

// At exit, Python before 3.14 unwinds a daemon thread that asks for the GIL, and unwinding through
// a destructor aborts the process. Such a thread is parked instead, as later Pythons do.
class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class T, int Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <class T, int Dimensions>
using Optional = std::optional<Array<T, Dimensions>>;
using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;  // to write to

template <class T>
std::span<const T> span_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

template <class T>
std::span<const T> span_of(const Optional<T, 1>& array) {
  return array ? span_of(*array) : std::span<const T>();
}

template <class T>
std::vector<T> vector_of(const Array<T, 1>& array) {
  return {array.data(), array.data() + array.size()};
}

// A view, which must be bound so that it keeps its owner alive.
template <class Owner>
nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> bytes_of(const Owner& owner, int index) {
  const std::span<uint8_t> bytes = owner.bytes_of(index);
  return {bytes.data(), {bytes.size()}};
}

template <class T>
const T* per_slot(const Optional<T, 1>& array, size_t slots) {
  require(!array || array->size() == slots, "every array needs one entry for each slot");
  return array ? array->data() : nullptr;
}

template <class T>
SlotArray<T> per_slot(const Optional<T, 2>& array, size_t slots) {
  static const T kNothing{};  // an empty array is still a given one
  if (!array) return {};
  require(array->shape(0) == slots, "every array needs one row for each slot");
  return {array->size() ? array->data() : &kNothing, static_cast<int64_t>(array->shape(1))};
}

std::span<const RecurrentStep> steps_of(const Array<int32_t, 2>& steps) {
  require(steps.shape(1) * sizeof(int32_t) == sizeof(RecurrentStep), "a step has four columns");
  return {reinterpret_cast<const RecurrentStep*>(steps.data()), steps.shape(0)};
}

Activation activation_named(const std::string& name) {
  require(name == "none" || name == "sigmoid" || name == "silu", "no such activation");
  return name == "none"   ? Activation::none
         : name == "silu" ? Activation::silu
                          : Activation::sigmoid;
}

// A read-only view that keeps its batch alive.
template <class T>
auto field(std::vector<T> Batch::* member) {
  return [member](const Batch& batch) {
    return nb::ndarray<nb::numpy, const T>((batch.*member).data(), {(batch.*member).size()});
  };
}

void bind_preprocess(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def("add_sliding",
           [](Batch& batch, const Batch& sliding) {
             require(sliding.tokens == batch.tokens, "the sliding batch has other tokens");
             batch.sliding.push_back(Batch(sliding));
           })
      .def("set_recurrence",
           [](Batch& batch, Array<int32_t, 2> steps, Array<int32_t, 1> starts) {
             const auto given = steps_of(steps);
             const auto bounds = span_of(starts);
             require(bounds.size() == size_t(batch.slots) + 1 && bounds[0] == 0 &&
                         std::is_sorted(bounds.begin(), bounds.end()) &&
                         size_t(bounds.back()) == given.size(),
                     "the slots' steps do not add up");
             batch.steps.assign(given.begin(), given.end());
             batch.step_starts = vector_of(starts);
           })
      .def_ro("tree_depth", &Batch::tree_depth)
      .def_prop_ro("ids", field(&Batch::ids))
      .def_prop_ro("slot_of_token", field(&Batch::slot_of_token))
      .def_prop_ro("token_starts", field(&Batch::token_starts))
      .def_prop_ro("positions", field(&Batch::positions))
      .def_prop_ro("mask_offsets", field(&Batch::mask_offsets))
      .def_prop_ro("output_starts", field(&Batch::output_starts))
      .def_prop_ro("output_rows", field(&Batch::output_rows))
      .def_prop_ro("ancestors", field(&Batch::ancestors))
      .def_prop_ro("cache_entries", field(&Batch::cache_entries));

  module.def(
      "preprocess",
      [](Array<int32_t, 1> fed, Array<int32_t, 1> prefill, Array<int32_t, 1> cached,
         Optional<int32_t, 1> outputs, Optional<int32_t, 1> held, Optional<bool, 1> paused,
         Optional<int64_t, 2> input_ids, Optional<int64_t, 2> draft_tokens,
         Optional<int32_t, 2> draft_parents, Optional<int32_t, 2> prefill_last_seen,
         Optional<int32_t, 2> pages, int window, int first_seen, bool two_way,
         std::optional<int64_t> token_bound) {
        const size_t slots = fed.size();
        require(slots <= 1 << 24, "the table has too many slots");
        require(token_bound.value_or(0) >= 0, "the token count given is negative");
        return preprocess({
            .slots = static_cast<int>(slots),
            .fed = fed.data(),
            .prefill = per_slot(Optional<int32_t, 1>(prefill), slots),
            .cached = per_slot(Optional<int32_t, 1>(cached), slots),
            .outputs = per_slot(outputs, slots),
            .held = per_slot(held, slots),
            .paused = per_slot(paused, slots),
            .input_ids = per_slot(input_ids, slots),
            .draft_tokens = per_slot(draft_tokens, slots),
            .draft_parents = per_slot(draft_parents, slots),
            .prefill_last_seen = per_slot(prefill_last_seen, slots),
            .pages = per_slot(pages, slots),
            .window = window,
            .first_seen = first_seen,
            .two_way = two_way,
            .token_bound = token_bound.value_or(-1),
        });
      },
      "fed"_a, "prefill"_a, "cached"_a, nb::kw_only(), "outputs"_a = nb::none(),
      "held"_a = nb::none(), "paused"_a = nb::none(), "input_ids"_a = nb::none(),
      "draft_tokens"_a = nb::none(), "draft_parents"_a = nb::none(),
      "prefill_last_seen"_a = nb::none(), "pages"_a = nb::none(), "window"_a = 0,
      "first_seen"_a = 0, "two_way"_a = false, "token_bound"_a = nb::none());
}

void bind_cpu(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_static(
          "from_capsule",
          [](nb::capsule capsule) {
            require(capsule.name() && !std::strcmp(capsule.name(), "forerun.Kernels"),
                    "not a table of kernels");
            return static_cast<const Kernels*>(capsule.data());
          },
          nb::rv_policy::reference);
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
  using GivenSeats = std::vector<std::pair<std::vector<int>, int>>;
  nb::class_<Cpu>(module, "Cpu")
      .def(
          "__init__",
          [](Cpu* cpu, const Kernels& kernels, int threads, const GivenSeats& given) {
            std::vector<Seat> seats;
            for (const auto& [processors, node] : given) seats.push_back({processors, node});
            new (cpu) Cpu(kernels, threads, std::move(seats));
          },
          "kernels"_a, "threads"_a, "seats"_a = GivenSeats())
      .def(
          "start_timing",
          [](Cpu& cpu) {
            std::lock_guard lock(cpu.busy);
            cpu.pool.start_timing();
          },
          nb::call_guard<WithoutGil>())
      .def(
          "stop_timing",
          [](Cpu& cpu) {
            std::lock_guard lock(cpu.busy);
            return cpu.pool.stop_timing();
          },
          nb::call_guard<WithoutGil>());
}

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("q8_0", Format::q8_0)
      .value("q4_k", Format::q4_k)
      .value("mxfp4", Format::mxfp4)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("q2_k", Format::q2_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("fit4", Format::fit4)
      .value("fit6", Format::fit6);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Cpu>, Format, int, int, bool, int>())
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("fill_bytes",
           [](Matrix& matrix, int part, int first, Array<uint8_t, 2> rows, Format source) {
             const size_t size = source == Format::f32 ? 4 : 2;
             require(rows.shape(1) == matrix.inputs() * size &&
                         rows.shape(0) <= size_t(matrix.outputs()),
                     "the rows have the wrong shape");
             require(reinterpret_cast<uintptr_t>(rows.data()) % size == 0,
                     "the rows are misaligned");
             WithoutGil released;
             return matrix.fill(part, first, rows.data(), static_cast<int>(rows.shape(0)), source);
           })
      .def("fill_blocks",
           [](Matrix& matrix, int part, int first, Array<uint8_t, 2> rows) {
             require(rows.shape(0) <= size_t(matrix.outputs()), "the rows have the wrong shape");
             WithoutGil released;
             return matrix.fill_blocks(part, first, rows.data(), int(rows.shape(0)), rows.shape(1));
           })
      .def(
          "fill_arrays",
          [](Matrix& matrix, int part, int first, Array<uint8_t, 2> codes, Array<float, 3> factors,
             Optional<float, 3> units) {
            require(codes.shape(0) <= size_t(matrix.outputs()), "the rows have the wrong shape");
            WithoutGil released;
            return matrix.fill_levels(part, first, int(codes.shape(0)),
                                      {codes.data(), codes.size()},
                                      {factors.data(), factors.size()},
                                      {units ? units->data() : nullptr, units ? units->size() : 0});
          },
          "part"_a, "first"_a, "codes"_a, "factors"_a, "units"_a.none())
      .def_prop_ro("packed",
                   [](const Matrix& matrix) {
                     return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(matrix.packed(),
                                                                               {matrix.bytes()});
                   })
      .def(
          "adopt",
          [](Matrix& matrix, Array<uint8_t, 1> packed) {
            WithoutGil released;
            matrix.adopt(span_of(packed));
          },
          "packed"_a.noconvert(), nb::keep_alive<1, 2>())
      .def("measure_inputs", &Matrix::measure_inputs, nb::call_guard<WithoutGil>())
      .def("take_squares",
           [](Matrix& matrix) {
             std::vector<float> sums;
             {
               WithoutGil released;
               sums = matrix.take_squares();
             }
             const size_t width = matrix.inputs();
             return nb::ndarray<nb::numpy, float>(sums.data(), {sums.size() / width, width}).cast();
           })
      .def(
          "set_importance",
          [](Matrix& matrix, Optional<float, 2> importance) {
            WithoutGil released;
            matrix.set_importance(
                {importance ? importance->data() : nullptr, importance ? importance->size() : 0});
          },
          "importance"_a.none())
      .def("set_order",
           [](Matrix& matrix, int expert, Array<int32_t, 1> order) {
             WithoutGil released;
             matrix.set_order(expert, vector_of(order));
           })
      .def("copy_rows", &Matrix::copy_rows, nb::call_guard<WithoutGil>())
      .def("set_bias", [](Matrix& matrix, int part, Array<float, 1> bias) {
        require(bias.size() == size_t(matrix.outputs()), "the bias has the wrong length");
        WithoutGil released;
        matrix.set_bias(part, bias.data());
      });

  nb::class_<States>(module, "States")
      .def(nb::init<int, int>())
      .def("bytes_of", &bytes_of<States>, nb::rv_policy::reference_internal)
      .def("copy", [](States& states, const std::vector<int>& from, const std::vector<int>& to) {
        require(from.size() == to.size(), "each source needs one target");
        for (size_t i = 0; i < from.size(); ++i) states.copy(from[i], to[i]);
      });

  nb::class_<RecurrentCache>(module, "RecurrentCache")
      .def("__init__",
           [](RecurrentCache* cache, std::shared_ptr<Cpu> cpu,
              std::tuple<int, int, int, int, int, int, bool> shape, int layers, int states,
              int log_rows) {
             const auto [channels, taps, key_heads, value_heads, key_dim, value_dim, tiled] = shape;
             new (cache) RecurrentCache(
                 cpu, {channels, taps, key_heads, value_heads, key_dim, value_dim, tiled}, layers,
                 states, log_rows);
           })
      .def("bytes_of", &bytes_of<RecurrentCache>, nb::rv_policy::reference_internal)
      .def("release", &RecurrentCache::release, nb::call_guard<WithoutGil>())
      .def("replay", [](RecurrentCache& cache, Array<int32_t, 2> steps) {
        const auto given = steps_of(steps);
        WithoutGil released;
        cache.replay(given);
      });

  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<std::shared_ptr<Cpu>, Format, int, int, int, int, bool>())
      .def_static("page_bytes", &KvCache::page_bytes)
      .def("bytes_of", &bytes_of<KvCache>, nb::rv_policy::reference_internal)
      .def("release", &KvCache::release, nb::call_guard<WithoutGil>())
      .def("copy",
           [](KvCache& cache, const std::vector<int32_t>& from, const std::vector<int32_t>& to) {
             require(from.size() == to.size(), "each source needs one target");
             WithoutGil released;
             cache.copy(from.data(), to.data(), from.size());
           });
}

using GivenRouting = std::tuple<int, bool, bool, float, int, int>;

Routing routing_of(const GivenRouting& given, const Array<float, 1>& bias) {
  const auto [chosen, sigmoid, normalize, scale, groups, chosen_groups] = given;
  return {chosen, sigmoid, normalize, scale, groups, chosen_groups, vector_of(bias), {}, {}};
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Cpu>>())
      .def("input", &Program::input)
      .def("embed", &Program::embed)
      .def("rms_norm",
           [](Program& program, int x, Array<float, 1> weight, float epsilon) {
             return program.rms_norm(x, vector_of(weight), epsilon);
           })
      .def("linear", &Program::linear, "x"_a, "matrix"_a, "residual"_a = nb::none())
      .def("rotations",
           [](Program& program, Array<float, 1> frequencies, float scale) {
             return program.rotations(vector_of(frequencies), scale);
           })
      .def("norm_heads",
           [](Program& program, int x, Array<float, 2> weights, float epsilon) {
             return program.norm_heads(x, {weights.data(), weights.data() + weights.size()},
                                       int(weights.shape(1)), epsilon);
           })
      .def("rope", &Program::rope)
      .def("join",
           [](Program& program, int left, int right) { return program.join_heads(left, right, 1); })
      .def("join_heads", &Program::join_heads)
      .def("slice_heads", &Program::slice_heads)
      .def("linear_heads", &Program::linear_heads)
      .def("soft_cap", &Program::soft_cap)
      .def("scale_by_position", &Program::scale_by_position)
      .def("experts",
           [](Program& program, int x, int scores, GivenRouting routing, Array<float, 1> bias,
              std::shared_ptr<Matrix> gate_up, std::shared_ptr<Matrix> down, int residual) {
             return program.experts(x, scores, routing_of(routing, bias), gate_up, down, residual);
           })
      .def("mixture",
           [](Program& program, int x, int scores, GivenRouting given, Array<float, 1> bias,
              std::shared_ptr<Matrix> gate_up, std::shared_ptr<Matrix> down, int residual,
              std::tuple<std::string, float, float> glu, Array<float, 1> scales) {
             const auto& [kind, alpha, limit] = glu;
             require(kind == "gelu" || kind == "clamped", "no such gate");
             Routing routing = routing_of(given, bias);
             routing.glu = {kind == "gelu" ? Glu::gelu : Glu::clamped, alpha, limit};
             routing.scales = vector_of(scales);
             return program.experts(x, scores, routing, gate_up, down, residual);
           })
      .def("recall", &Program::recall)
      .def("remember", &Program::remember)
      .def("store", &Program::store)
      .def("attention",
           [](Program& program, int qkv, std::shared_ptr<KvCache> cache, int layer, float scale) {
             return program.attention(qkv, cache, layer, scale, std::nullopt, true, {});
           })
      .def(
          "layer_attention",
          [](Program& program, int x, std::shared_ptr<KvCache> cache, int layer, float scale,
             std::optional<size_t> sliding, bool stores, Optional<float, 1> sinks) {
            return program.attention(x, cache, layer, scale, sliding, stores,
                                     sinks ? vector_of(*sinks) : std::vector<float>());
          },
          "x"_a, "cache"_a, "layer"_a, "scale"_a, "sliding"_a.none(), "stores"_a, "sinks"_a.none())
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("geglu", &Program::geglu)
      .def("gate",
           [](Program& program, int x, int gates, const std::string& activation) {
             return program.gate(x, gates, activation_named(activation));
           })
      .def("block_conv",
           [](Program& program, int x, int corrections, Array<float, 2> weights) {
             return program.block_conv(x, corrections,
                                       {weights.data(), weights.data() + weights.size()});
           })
      .def("short_conv",
           [](Program& program, int x, std::shared_ptr<RecurrentCache> cache, int layer,
              Array<float, 2> weights, const std::string& activation) {
             return program.short_conv(x, cache, layer,
                                       {weights.data(), weights.data() + weights.size()},
                                       activation_named(activation));
           })
      .def("gated_delta",
           [](Program& program, int qkv, int gates, std::shared_ptr<RecurrentCache> cache,
              int layer, Array<float, 1> rates, Array<float, 1> biases) {
             return program.gated_delta(qkv, gates, cache, layer, vector_of(rates),
                                        vector_of(biases));
           })
      .def("output_rows", &Program::output_rows)
      .def("finish", &Program::finish)
      .def("result_shape", &Program::result_shape)
      .def("take_profile", &Program::take_profile, nb::call_guard<WithoutGil>())
      .def(
          "run",
          [](Program& program, const Batch& batch, FloatRows result, Optional<float, 2> input,
             Optional<int32_t, 1> recalled, Optional<int32_t, 1> remembered, bool hears_signals) {
            require(program.result_shape(batch) == std::pair(result.shape(0), result.shape(1)),
                    "the result array has the wrong shape");
            PassInputs inputs{{}, span_of(recalled), span_of(remembered)};
            if (input) inputs.rows = {input->data(), input->size()};
            WithoutGil released;
            return program.run(batch, inputs, result.data(), [=] {
              if (!hears_signals) return;
              nb::gil_scoped_acquire acquired;
              if (PyErr_CheckSignals()) throw nb::python_error();
            });
          },
          "batch"_a, "result"_a.noconvert(), "input"_a.none(), "recalled"_a.none(),
          "remembered"_a.none(), "hears_signals"_a);
}

void bind_sampling(nb::module_& module) {
  const auto threads = "cpu"_a = nb::none();
  module.def("noise", noise);
  module.def(
      "adjust",
      [](const Kernels& kernels, Array<float, 1> logits, Array<int32_t, 1> bias_ids,
         Array<float, 1> bias_values, Array<int32_t, 1> history, size_t prompt_length,
         float repetition, float frequency, float presence, Optional<uint32_t, 1> allowed,
         Cpu* cpu) {
        float* result = new float[logits.size()];
        const nb::capsule owner(result,
                                [](void* it) noexcept { delete[] static_cast<float*>(it); });
        adjust({kernels, cpu}, span_of(logits),
               {span_of(bias_ids), span_of(bias_values), span_of(history), prompt_length,
                repetition, frequency, presence, span_of(allowed)},
               result);
        return nb::ndarray<nb::numpy, float>(result, {logits.size()}, owner);
      },
      "kernels"_a, "logits"_a, "bias_ids"_a, "bias_values"_a, "history"_a, "prompt_length"_a,
      "repetition"_a, "frequency"_a, "presence"_a, "allowed"_a = nb::none(), threads);
  module.def(
      "draw",
      [](const Kernels& kernels, Array<float, 1> logits, float temperature, float min_p, int top_k,
         float top_p, uint64_t seed, uint64_t position, Cpu* cpu) {
        return draw({kernels, cpu}, span_of(logits), {temperature, min_p, top_k, top_p}, seed,
                    position);
      },
      "kernels"_a, "logits"_a, "temperature"_a, "min_p"_a, "top_k"_a, "top_p"_a, "seed"_a,
      "position"_a, threads);
  module.def(
      "guesses",
      [](const Kernels& kernels, Array<float, 1> logits, float temperature, float min_p, int top_k,
         float top_p, uint64_t seed, uint64_t position, int count, Cpu* cpu) {
        return guesses({kernels, cpu}, span_of(logits), {temperature, min_p, top_k, top_p}, seed,
                       position, count);
      },
      "kernels"_a, "logits"_a, "temperature"_a, "min_p"_a, "top_k"_a, "top_p"_a, "seed"_a,
      "position"_a, "count"_a, threads);
  module.def(
      "logprobs",
      [](const Kernels& kernels, Array<float, 1> logits, int token, int count, Cpu* cpu) {
        return logprobs({kernels, cpu}, span_of(logits), token, count);
      },
      "kernels"_a, "logits"_a, "token"_a, "count"_a, threads);
}

}  // namespace

NB_MODULE(_native, module) {
  // An engine that is still alive at exit is no leak worth a page on the user's terminal.
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_DRAFT_ROWS") = kMaxTreeRows;
  module.attr("MAX_TAPS") = kMaxTaps;
  bind_preprocess(module);
  bind_cpu(module);
  bind_storage(module);
  bind_program(module);
  bind_sampling(module);
}
