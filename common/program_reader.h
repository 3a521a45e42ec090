// Decodes a call's score program, and checks that it stays inside its tables.
#pragma once

#include <string_view>
#include <vector>

#include "common/buffer.h"
#include "common/program.h"
#include "common/sums.h"

namespace jsa {

class ProgramReader {
 public:
  // A result that the kernels add to. It must be cleared first, and finished if it is exact.
  struct Sum {
    void* data;
    int64_t bytes;
    bool is_exact;
  };

  // Add the sums last.
  void add_table(const Table& table, ffi::DataType type, bool is_sum) {
    tables_.push_back(table), types_.push_back(type);
    if (is_sum) sums_.push_back({table.data, table.size() * int64_t(ffi::ByteWidth(type)), false});
  }

  // `code` is the Outputs and then the Operations, or empty for a call with no program.
  bool read(std::string_view code, Problem& p) {
    constexpr size_t kHead = sizeof(ScoreProgram::Outputs);
    if (code.empty()) return tables_.empty();
    if (code.size() <= kHead || (code.size() - kHead) % sizeof(Operation)) return false;
    operations_.resize((code.size() - kHead) / sizeof(Operation));
    memcpy(&program_.outputs, code.data(), kHead);
    memcpy(operations_.data(), code.data() + kHead, code.size() - kHead);
    const int count = operations_.size();
    const ScoreProgram::Outputs& outputs = program_.outputs;
    for (const int64_t output : {outputs.logit, outputs.keeps, outputs.survives, outputs.derivative,
                                 outputs.gradient, outputs.gradient_tangent}) {
      if (output < -1 || output >= count || outputs.logit < 0) return false;
    }
    for (int n = 0; n < count; ++n) {
      for (const int64_t arg : operations_[n].args) {
        if (arg < -1 || arg >= n) return false;
      }
      if (operations_[n].is_sum() && !check_sum(operations_[n], p)) return false;
      if (operations_[n].is_load() && !check_load(operations_[n], p)) return false;
    }
    find_stages();
    program_ = {program_.outputs, operations_.data(),
                stages_.data(),   count,
                tables_.data(),   static_cast<int>(tables_.size())};
    p.scores.program = &program_;
    p.masking.by_program = program_.outputs.keeps >= 0;
    return true;
  }

  const std::vector<Sum>& sums() const { return sums_; }

 private:
  int64_t first_sum() const { return tables_.size() - sums_.size(); }

  bool has_type(const Operation& x) const {
    constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64,  ffi::S32, ffi::U32, ffi::S64,
                                        ffi::U64, ffi::BF16, ffi::F16, ffi::PRED};
    return static_cast<uint64_t>(x.type) < std::size(kTypes) &&
           types_[x.data] == kTypes[static_cast<int>(x.type)];
  }

  bool check_load(const Operation& x, const Problem& p) const {
    if (x.data < 0 || x.data >= first_sum() || !has_type(x)) return false;
    if (x.code == Code::k_by_pair) return tables_[x.data].columns % 8 == 0;
    if (x.code == Code::k_by_distance) return tables_[x.data].columns > 2 * kDistanceMargin;
    const int64_t entries = int64_t{tables_[x.data].rows} * tables_[x.data].columns;
    const Tensor& tokens = x.code == Code::k_by_query ? p.query : p.key;
    return x.code == Code::k_load || (entries % kTile == 0 && entries >= tokens.places());
  }

  // An ExactSum spans several columns of its buffer, so this divides the table's columns by that.
  bool check_sum(const Operation& x, const Problem& p) {
    const bool is_double = p.dtype == DType::kFloat64, is_exact = x.code == Code::k_exact_sum;
    if (x.data < first_sum() || x.data >= int64_t(tables_.size()) || !has_type(x) ||
        x.type != (is_double ? Type::kFloat64 : Type::kFloat32)) {
      return false;
    }
    Sum& sum = sums_[x.data - first_sum()];
    if (!is_exact || sum.is_exact) return is_exact == sum.is_exact;
    const int words = is_double ? sizeof(ExactSum<double>) / 8 : sizeof(ExactSum<float>) / 4;
    if (tables_[x.data].columns % words) return false;
    tables_[x.data].columns /= words;
    return sum.is_exact = true;
  }

  void find_stages() {
    const int count = operations_.size();
    stages_.assign(count, 0);
    const auto need = [&](int64_t n, int stages) {
      if (n >= 0) stages_[n] |= stages;
    };
    const ScoreProgram::Outputs& outputs = program_.outputs;
    need(outputs.logit, kLogit), need(outputs.keeps, kKeeps), need(outputs.survives, kSurvives);
    need(outputs.derivative, kDerivative);
    need(outputs.gradient, kSecondOrder), need(outputs.gradient_tangent, kSecondOrder);
    for (int n = count; n-- > 0;) {
      if (operations_[n].is_sum()) need(n, outputs.gradient < 0 ? kDerivative : kSecondOrder);
      for (const int64_t arg : operations_[n].args) need(arg, stages_[n]);
    }
    for (int n = 0; n < count; ++n) {
      const Operation& x = operations_[n];
      bool is_of_head = (x.code == Code::k_literal || x.args[0] >= 0) && !x.is_sum();
      for (const int64_t arg : x.args) is_of_head &= arg < 0 || stages_[arg] == kOfHead;
      if (is_of_head) stages_[n] = kOfHead;
    }
  }

  ScoreProgram program_{};
  std::vector<Operation> operations_;
  std::vector<uint8_t> stages_;
  std::vector<Table> tables_;
  std::vector<ffi::DataType> types_;
  std::vector<Sum> sums_;
};

}  // namespace jsa
