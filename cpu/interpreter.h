// Runs a score program on a chunk of pairs at a time. Each operation is a loop over vectors.
#pragma once

#include "common/program.h"
#include "cpu/packing.h"

namespace jsa::cpu::JSA_ISA {

class Interpreter {
 public:
  // For at most `capacity` pairs at once. With no program it takes no memory, and must not run.
  Interpreter(const Problem& p, Arena& arena, int capacity);
  ~Interpreter() { flush(); }

  explicit operator bool() const { return program_; }
  const ScoreProgram::Outputs& outputs() const { return program_->outputs; }

  // Whether the program passes `leaf` through to `output` unchanged.
  bool is_leaf(int64_t output, Code leaf) const {
    return program_->operations[output].code == leaf;
  }
  bool has_sums() const { return num_sums_ > 0; }

  // Where the caller puts a leaf's values before `run(stages)`. Null if those stages do not read
  // it.
  template <typename T>
  T* leaf(Code code, int stages) const {
    const int operation = leaves_[static_cast<int>(code)];
    return operation >= 0 && (program_->stages[operation] & stages) ? values<T>(operation)
                                                                    : nullptr;
  }

  void run(int stages, int batch, int head, int count, bool adds_sums = false);

  template <typename T>
  T* values(int64_t operation) const {
    return reinterpret_cast<T*>(registers_ + (operation + 1) * pitch_);
  }

 private:
  // A sum's terms gather here while their places lie close together, as they do by token and by
  // distance. That spares an atomic addition for each pair.
  struct Window {
    static constexpr int kSize = 1024;
    int64_t first;
    int low, high;  // the entries in use
    double totals[kSize];
  };

  void execute(int operation, int count);
  template <typename Real>
  void add_terms(int operation, Window& window, int count);
  void make_room(const Operation& sum, Window& window, int64_t low, int64_t high);
  void flush(const Operation& sum, Window& window);
  void flush();

  const ScoreProgram* const program_;
  const int capacity_, real_bytes_, pitch_, num_sums_;
  int leaves_[static_cast<int>(Code::k_load)];
  char* const registers_;
  Window* const windows_;
  int batch_ = -1, head_ = -1;
};

}  // namespace jsa::cpu::JSA_ISA
