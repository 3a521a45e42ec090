// Compiled once for each instruction set, which JSA_ISA names.
#include "cpu/interpreter.h"

#include "common/sums.h"
#include "cpu/elements.h"

namespace jsa::cpu::JSA_ISA {
namespace {

// Calls `body(T{})`, with the type that an operation's result is held in.
template <typename Body>
JSA_INLINE void with_type(Type type, Body body) {
  switch (type) {
    case Type::kFloat32:
    case Type::kBFloat16:
    case Type::kFloat16:
      return body(float{});
    case Type::kFloat64:
      return body(double{});
    case Type::kUint32:
      return body(uint32_t{});
    case Type::kInt64:
      return body(int64_t{});
    case Type::kUint64:
      return body(uint64_t{});
    default:
      return body(int32_t{});
  }
}

bool is_sum(const Operation& x) { return x.code == Code::k_sum || x.code == Code::k_exact_sum; }

int count_sums(const ScoreProgram* program) {
  int count = 0;
  for (int n = 0; program && n < program->num_operations; ++n)
    count += is_sum(program->operations[n]);
  return count;
}

int widest_bytes(const ScoreProgram* program) {
  int bytes = 4;
  for (int n = 0; program && n < program->num_operations; ++n)
    with_type(program->operations[n].type, [&](auto x) { bytes = greater<int>(bytes, sizeof(x)); });
  return bytes;
}

template <typename Stored>
JSA_INLINE auto widen(Stored entry) {
  if constexpr (sizeof(Stored) == 2) {
    return entry.widen();
  } else {
    return +entry;
  }
}

// The table entries that one row of a panel indexes. Mostly they are evenly spaced, so that loads
// and sums need no gather.
struct Run {
  static constexpr int kLength = kPanel<float>;
  int64_t first, step;
  bool is_regular;

  JSA_INLINE static Run of(const Table& table, const int32_t* rows, const int32_t* columns,
                           int count) {
    if (count < kLength) return {};
    const uint32_t down = uint32_t(rows[1]) - rows[0], across = uint32_t(columns[1]) - columns[0];
    uint32_t strays = 0;
    for (uint32_t i = 0; i < kLength; ++i) {
      strays |= (rows[i] ^ (rows[0] + i * down)) | (columns[i] ^ (columns[0] + i * across));
      strays |= (uint32_t(rows[i]) >= uint32_t(table.rows)) |
                (uint32_t(columns[i]) >= uint32_t(table.columns));
    }
    return {table.index(rows[0], columns[0]),
            int64_t{int32_t(down)} * table.columns + int32_t(across), !strays};
  }

  // Calls `visit(step)`, with a constant where the compiler can make vectors of that.
  template <typename Visit>
  JSA_INLINE void with_step(Visit visit) const {
    step == 0 ? visit(0) : step == 1 ? visit(1) : step == -1 ? visit(-1) : visit(step);
  }
};

template <typename Stored, typename T>
void load(T* __restrict result, const Stored* entries, const Table& table, const int32_t* rows,
          const int32_t* columns, int count) {
  for (int first = 0; first < count; first += Run::kLength) {
    const Run run = Run::of(table, rows + first, columns + first, count - first);
    if (run.is_regular) {
      run.with_step([&](int64_t step) {
        for (int i = 0; i < Run::kLength; ++i)
          result[first + i] = widen(entries[run.first + i * step]);
      });
      continue;
    }
    for (int i = first; i < lesser(count, first + Run::kLength); ++i)
      result[i] = widen(entries[table.index(rows[i], columns[i])]);
  }
}

template <typename Real>
void add_to_table(const Operation& sum, const Table& table, int batch, int head, int64_t offset,
                  Real term) {
  if (term == 0) return;
  if (sum.code == Code::k_sum) return add_atomically(table.of<Real>(batch, head)[offset], term);
  table.of<ExactSum<Real>>(batch, head)[offset].add(term);
}

template <op::Takes kTakes, typename Apply>
JSA_INLINE void for_each(Type type, void* result, const void* a, const void* b, int count,
                         Apply apply) {
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (kTakes == op::Takes::kAny || op::kIsFloat<T> == (kTakes == op::Takes::kFloats)) {
      auto* __restrict const target = static_cast<decltype(apply(zero, zero))*>(result);
      for (int i = 0; i < count; ++i)
        target[i] = apply(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
    }
  });
}

}  // namespace

Interpreter::Interpreter(const Problem& p, Arena& arena, int capacity)
    : program_(p.scores.program),
      capacity_(capacity),
      real_bytes_(greater(element_bytes(p.dtype), 4)),
      pitch_(capacity * greater(real_bytes_, widest_bytes(program_))),
      num_sums_(count_sums(program_)),
      registers_(arena.take<char>(program_ ? (program_->num_operations + 1) * int64_t{pitch_} : 0)),
      windows_(arena.take<Window>(num_sums_)) {
  for (int& operation : leaves_) operation = -1;
  for (int n = 0; program_ && n < program_->num_operations; ++n) {
    const auto code = static_cast<uint64_t>(program_->operations[n].code);
    if (code < static_cast<int>(Code::k_load)) leaves_[code] = n;
  }
  for (int i = 0; windows_ && i < num_sums_; ++i)
    windows_[i].first = windows_[i].low = windows_[i].high = 0;
}

void Interpreter::run(int stages, int batch, int head, int count, bool adds_sums) {
  if (batch != batch_ || head != head_) {
    flush();
    batch_ = batch, head_ = head;
    stages |= kOfHead;
  }
  Window* window = windows_;
  for (int n = 0; n < program_->num_operations; ++n) {
    const int own = program_->stages[n];
    if (!is_sum(program_->operations[n])) {
      if (own & stages) execute(n, own == kOfHead ? capacity_ : count);
    } else if (adds_sums) {
      real_bytes_ == 4 ? add_terms<float>(n, *window++, count)
                       : add_terms<double>(n, *window++, count);
    }
  }
}

void Interpreter::execute(int operation, int count) {
  const Operation& x = program_->operations[operation];
  void *const result = values<char>(operation), *const a = values<char>(x.args[0]),
              *const b = values<char>(x.args[x.args[1] >= 0]);
  const Type type = x.args[0] < 0 ? x.type : program_->operations[x.args[0]].type;
  const auto fill = [&](auto entry_of) {
    with_type(x.type, [&](auto zero) {
      auto* __restrict const target = static_cast<decltype(zero)*>(result);
      for (int i = 0; i < count; ++i) target[i] = entry_of(zero, i);
    });
  };
  const auto load_from = [&](auto stored) {
    const Table& table = program_->tables[x.data];
    load(static_cast<decltype(widen(stored))*>(result), table.of<decltype(stored)>(batch_, head_),
         table, static_cast<int32_t*>(a), static_cast<int32_t*>(b), count);
  };
  // libm's tanh takes one number at a time, and softcap is too common for that.
  if (x.code == Code::k_tanh) {
    return with_type(type, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (op::kIsFloat<T>) {
        for (int i = 0; i < count; i += kLanes<T>)
          vector_at(values<T>(operation) + i) =
              hyperbolic_tangent<T>(vector_at(static_cast<T*>(a) + i));
      }
    });
  }
  switch (x.code) {
    case Code::k_literal:
      return fill([bits = x.data](auto zero, int) {
        return bit_cast<decltype(zero)>(op::Signed<decltype(zero)>(bits));
      });
    case Code::k_bitcast:
      return with_type(type, [&](auto zero) { memcpy(result, a, count * sizeof(zero)); });
    case Code::k_load:
    case Code::k_by_query:
    case Code::k_by_key:
    case Code::k_by_distance:
    case Code::k_by_pair:
      if (x.type == Type::kBFloat16) return load_from(BFloat16{});
      if (x.type == Type::kFloat16) return load_from(Float16{});
      return x.type == Type::kBool ? load_from(uint8_t{}) : with_type(x.type, load_from);
    case Code::k_convert:
      return with_type(type, [&](auto from) {
        fill([a](auto zero, int i) {
          return op::convert<decltype(zero)>(static_cast<decltype(from)*>(a)[i]);
        });
      });
    case Code::k_select:
      return fill([a, b, c = values<char>(x.args[2])](auto zero, int i) {
        using T = decltype(zero);
        const T on_true = static_cast<T*>(b)[i], on_false = reinterpret_cast<T*>(c)[i];
        return static_cast<int32_t*>(a)[i] ? on_true : on_false;
      });
#define JSA_CASE(name, takes, unused)                                                          \
  case Code::k_##name:                                                                         \
    return for_each<op::Takes::takes>(type, result, a, b, count, [](auto first, auto second) { \
      return op::apply_##name(first, second);                                                  \
    });
      JSA_OPERATIONS(JSA_CASE)
    default:
      return;
  }
}

template <typename Real>
void Interpreter::add_terms(int operation, Window& window, int count) {
  const Operation& sum = program_->operations[operation];
  const Table table = program_->tables[sum.data];
  const int32_t *const rows = values<int32_t>(sum.args[0]), *const columns =
                                                                values<int32_t>(sum.args[1]);
  const Real* const terms = values<Real>(sum.args[2]);
  for (int first = 0; first < count; first += Run::kLength) {
    const int length = lesser(count - first, Run::kLength);
    const Run run = Run::of(table, rows + first, columns + first, length);
    const Real* const own = terms + first;
    if (run.is_regular && run.step >= -1 && run.step <= 1) {
      const int64_t last = run.first + run.step * (length - 1);
      make_room(sum, window, lesser(run.first, last), greater(run.first, last) + 1);
      double* __restrict const totals = window.totals + (run.first - window.first);
      if (run.step == 0) {
        Real total = 0;
        _Pragma("omp simd reduction(+ : total)")
        for (int i = 0; i < Run::kLength; ++i) total += own[i];
        *totals += total;
      } else {
        run.with_step([&](int64_t step) {
          for (int i = 0; i < Run::kLength; ++i) totals[i * step] += own[i];
        });
      }
      continue;
    }
    // Neighbours that share an entry, as those of one block do, are added first.
    int64_t offsets[Run::kLength], low = INT64_MAX, high = 0;
    Real totals[Run::kLength];
    int distinct = 0;
    for (int i = first, end = first + length; i < end; ++distinct) {
      const int32_t row = rows[i], column = columns[i];
      Real total = terms[i];
      while (++i < end && rows[i] == row && columns[i] == column) total += terms[i];
      const int64_t offset = offsets[distinct] = table.index(row, column);
      totals[distinct] = total, low = lesser(low, offset), high = greater(high, offset + 1);
    }
    if (high - low > 4 * length) {
      for (int n = 0; n < distinct; ++n)
        add_to_table(sum, table, batch_, head_, offsets[n], totals[n]);
      continue;
    }
    make_room(sum, window, low, high);
    for (int n = 0; n < distinct; ++n) window.totals[offsets[n] - window.first] += totals[n];
  }
}

// Moves or widens the window, so that it covers the entries from `low` up to `high`.
void Interpreter::make_room(const Operation& sum, Window& window, int64_t low, int64_t high) {
  if (window.low == window.high || low < window.first || high > window.first + Window::kSize) {
    flush(sum, window);
    window.first = low - (Window::kSize - (high - low)) / 2;
    window.low = window.high = low - window.first;
  }
  while (window.low > low - window.first) window.totals[--window.low] = 0;
  while (window.high < high - window.first) window.totals[window.high++] = 0;
}

void Interpreter::flush(const Operation& sum, Window& window) {
  for (const Table& table = program_->tables[sum.data]; window.low < window.high; ++window.low) {
    const double total = window.totals[window.low];
    const int64_t offset = window.first + window.low;
    real_bytes_ == 4 ? add_to_table<float>(sum, table, batch_, head_, offset, total)
                     : add_to_table(sum, table, batch_, head_, offset, total);
  }
}

void Interpreter::flush() {
  Window* window = windows_;
  for (int n = 0; batch_ >= 0 && n < program_->num_operations; ++n) {
    if (is_sum(program_->operations[n])) flush(program_->operations[n], *window++);
  }
}

}  // namespace jsa::cpu::JSA_ISA
