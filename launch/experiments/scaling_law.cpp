#include "launch/experiments/scaling_law.h"

#include <iomanip>
#include <set>

#include "core/util/random.h"

namespace conclave {
namespace {

constexpr double huber_delta = 1e-3;
constexpr int resamples = 400;

// log E, log A, log B, alpha, beta and gamma, where A and B are for sizes relative to the centre.
using Unknowns = std::array<double, 6>;
using Equations = std::array<std::array<double, 7>, 6>;  // each row ends with its right-hand side

// By elimination, which needs no pivoting because the matrix is positive definite.
Unknowns solve(Equations rows) {
  for (size_t pivot = 0; pivot < rows.size(); ++pivot) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (size_t column = 0; column < rows[row].size(); ++column)
        rows[row][column] -= factor * rows[pivot][column];
    }
  }
  Unknowns solution{};
  for (size_t i = 0; i < rows.size(); ++i) solution[i] = rows[i].back() / rows[i][i];
  return solution;
}

// The runs in logarithms, with their sizes centred so that the unknowns are nearly independent.
class Problem {
 public:
  Problem(const std::vector<Observation>& runs, bool varies_experts) {
    for (const Observation& run : runs) {
      points_.push_back({std::log(run.parameters), std::log(run.tokens),
                         varies_experts ? std::log(run.experts) : 0, std::log(run.loss)});
    }
    for (const auto size : {&Point::parameters, &Point::tokens, &Point::experts}) {
      for (const Point& point : points_) centre_.*size += point.*size / std::ssize(points_);
      for (Point& point : points_) point.*size -= centre_.*size;
    }
  }

  [[nodiscard]] ScalingLaw best_of_many_starts() const {
    const double lowest = std::ranges::min(points_, {}, &Point::loss).loss;
    std::vector<Unknowns> starts;
    for (const double floor : {0.1, 0.5, 0.9}) {
      for (const double split : {0.25, 0.75}) {
        for (const double alpha : {0.1, 0.3, 0.6, 1.0}) {
          for (const double beta : {0.1, 0.3, 0.6, 1.0}) {
            starts.push_back({lowest + std::log(floor), lowest + std::log((1 - floor) * split),
                              lowest + std::log((1 - floor) * (1 - split)), alpha, beta, 0});
          }
        }
      }
    }
#pragma omp parallel for schedule(dynamic)
    for (Unknowns& start : starts) start = descend(start);
    return law_of(std::ranges::min(starts, {}, [&](const Unknowns& one) { return cost(one); }));
  }

  [[nodiscard]] ScalingLaw starting_from(const ScalingLaw& law) const {
    return law_of(
        descend({std::log(law.e),
                 std::log(law.a) - law.alpha * centre_.parameters - law.gamma * centre_.experts,
                 std::log(law.b) - law.beta * centre_.tokens, law.alpha, law.beta, law.gamma}));
  }

  // Whether one size follows from the others, so that their effects cannot be told apart.
  [[nodiscard]] bool has_tied_sizes() const {
    const auto dot = [&](double Point::* left, double Point::* right) {
      double sum = 0;
      for (const Point& point : points_) sum += point.*left * point.*right;
      return sum;
    };
    const auto correlation = [&](double Point::* left, double Point::* right) {
      return dot(left, right) / std::sqrt(dot(left, left) * dot(right, right) + 1e-30);
    };
    const double x = correlation(&Point::parameters, &Point::tokens);
    const double y = correlation(&Point::parameters, &Point::experts);
    const double z = correlation(&Point::tokens, &Point::experts);
    return 1 + 2 * x * y * z - x * x - y * y - z * z < 2e-3;  // the determinant
  }

 private:
  struct Point {
    double parameters;
    double tokens;
    double experts;
    double loss;
  };

  [[nodiscard]] ScalingLaw law_of(const Unknowns& u) const {
    return {std::exp(u[0]),
            std::exp(u[1] + u[3] * centre_.parameters + u[5] * centre_.experts),
            std::exp(u[2] + u[4] * centre_.tokens),
            u[3],
            u[4],
            u[5]};
  }

  // The Huber loss. Any `equations` get those of a least-squares step, weighted to share its slope.
  double cost(const Unknowns& u, Equations* equations = nullptr) const {
    const double floor = std::exp(u[0]);
    double sum = 0;
    for (const Point& point : points_) {
      const double of_size = std::exp(u[1] - u[3] * point.parameters - u[5] * point.experts);
      const double of_data = std::exp(u[2] - u[4] * point.tokens);
      const double predicted = floor + of_size + of_data;
      const double error = point.loss - std::log(predicted);
      const double clipped = std::min(std::abs(error), huber_delta);
      sum += clipped * (std::abs(error) - clipped / 2);
      if (!equations) continue;
      const double weight =
          huber_delta / std::max(std::abs(error), huber_delta) / (predicted * predicted);
      const std::array slopes{floor,
                              of_size,
                              of_data,
                              -of_size * point.parameters,
                              -of_data * point.tokens,
                              -of_size * point.experts,
                              error * predicted};
      for (size_t row = 0; row < equations->size(); ++row) {
        for (size_t column = 0; column < slopes.size(); ++column)
          (*equations)[row][column] += weight * slopes[row] * slopes[column];
      }
    }
    return std::isnan(sum) ? INFINITY : sum;
  }

  // Levenberg-Marquardt.
  [[nodiscard]] Unknowns descend(Unknowns now) const {
    Equations equations{};
    double lowest = cost(now, &equations);
    double damping = 1e-3;
    for (int step = 0; step < 500 && damping < 1e6; ++step) {
      Equations damped = equations;
      for (size_t i = 0; i < damped.size(); ++i) damped[i][i] += damping;
      Unknowns next = solve(damped);
      std::ranges::transform(next, now, next.begin(), std::plus<>());
      Equations there{};
      const double reached = cost(next, &there);
      damping = reached < lowest ? std::max(damping / 5, 1e-12) : damping * 10;
      if (reached >= lowest) continue;
      now = next;
      equations = there;
      if (std::exchange(lowest, reached) - reached < 1e-9 * reached) break;
    }
    return now;
  }

  std::vector<Point> points_;
  Point centre_{};
};

size_t count_values(const std::vector<Observation>& runs, double Observation::* size) {
  std::set<double> values;
  for (const Observation& run : runs) values.insert(run.*size);
  return values.size();
}

// Why the runs cannot decide the coefficients, or nothing.
std::string find_lack(const std::vector<Observation>& runs, bool varies_experts) {
  for (const auto& [name, size] :
       {std::pair{"model size", &Observation::parameters}, {"token count", &Observation::tokens}}) {
    if (const auto count = static_cast<int64_t>(count_values(runs, size)); count < 3)
      return concat("it has ", plural(count, name), ", and an exponent needs at least 3");
  }
  std::set<std::array<double, 3>> shapes;
  for (const Observation& run : runs) shapes.insert({run.parameters, run.tokens, run.experts});
  if (const size_t unknowns = varies_experts ? 6 : 5; shapes.size() <= unknowns)
    return concat("it has ", shapes.size(), " different runs, and ", unknowns,
                  " coefficients need more than that");
  if (varies_experts && count_values(runs, &Observation::experts) < 2)
    return "it has one number of experts";
  if (Problem(runs, varies_experts).has_tied_sizes()) {
    return concat(varies_experts ? "parameters, tokens and experts" : "parameters and tokens",
                  " change in step, so their effects cannot be told apart. Vary each by itself");
  }
  return "";
}

// A term that hardly changes over the runs has an arbitrary exponent.
std::string find_flaw(const ScalingLaw& law, const std::vector<Observation>& runs) {
  for (const auto& [name, size] :
       {std::pair{"parameters", &Observation::parameters}, {"tokens", &Observation::tokens}}) {
    auto [small, large] = std::ranges::minmax(runs, {}, size);
    Observation grown = small;
    grown.*size = large.*size;
    if (!(law(grown) < law(small) * (1 - huber_delta)))
      return concat("the loss does not fall with more ", name);
  }
  return "";
}

}  // namespace

double ScalingLaw::operator()(const Observation& run) const {
  return e + a / std::pow(run.parameters, alpha) / std::pow(run.experts, gamma) +
         b / std::pow(run.tokens, beta);
}

Observation ScalingLaw::best_run(double flops, const Observation& like) const {
  const double product = flops / like.flops * like.parameters * like.tokens;
  const double log_size = (std::log(alpha * a / (beta * b) / std::pow(like.experts, gamma)) +
                           beta * std::log(product)) /
                          (alpha + beta);
  Observation best{std::exp(log_size), product / std::exp(log_size), 0, like.experts, flops};
  best.loss = (*this)(best);
  return best;
}

LawFit::LawFit(const std::vector<Observation>& given) : runs(keep_best_settings(given)) {
  if (runs.size() < given.size()) {
    warnings.push_back(concat("left out ", plural(std::ssize(given) - std::ssize(runs), "run"),
                              " whose size and length other settings train better"));
  }
  if (std::ranges::count(runs, 0, &Observation::experts) > 0) {
    if (count_values(runs, &Observation::experts) > 2)
      reject("some runs give their number of experts, and others do not");
    for (Observation& run : runs) run.experts = 0;
  }
  varies_experts = count_values(runs, &Observation::experts) > 1;
  std::string fault = find_lack(runs, varies_experts);
  if (fault.empty()) {
    law = Problem(runs, varies_experts).best_of_many_starts();
    fault = find_flaw(law, runs);
  }
  if (!fault.empty()) reject("the data cannot support a fit: ", fault);

  resampled.resize(resamples);
#pragma omp parallel for schedule(dynamic)
  for (int i = 0; i < resamples; ++i) {
    std::vector<Observation> drawn(runs.size());
    for (size_t j = 0; j < runs.size(); ++j)
      drawn[j] = runs[random_bits(random_bits(0, i), j) % runs.size()];
    resampled[i] = Problem(drawn, varies_experts).starting_from(law);
  }
  for (const auto& [name, exponent] : std::span(law_coefficients).subspan(3, 2)) {
    const auto [low, high] = interval(exponent);
    if (high - low < law.*exponent) continue;
    warnings.push_back(concat("the data supports ", name, " only weakly: it may be anywhere from ",
                              fixed(low, 2), " to ", fixed(high, 2),
                              ". Add runs over a wider range before you rely on it"));
  }

  std::vector<Observation> rest = runs;
  std::ranges::sort(rest, {}, &Observation::flops);
  const double threshold = rest[rest.size() - std::max<size_t>(1, rest.size() / 10)].flops;
  for (; !rest.empty() && rest.back().flops >= threshold; rest.pop_back())
    held_out.push_back(rest.back());
  if (const std::string lack = find_lack(rest, varies_experts); !lack.empty()) {
    warnings.push_back("the fit is untested: without its largest runs, " + lack);
    held_out.clear();
  } else {
    without_held_out = Problem(rest, varies_experts).best_of_many_starts();
  }
}

std::array<double, 2> LawFit::interval(
    const std::function<double(const ScalingLaw&)>& quantity) const {
  std::vector<double> values;
  std::ranges::transform(resampled, std::back_inserter(values), quantity);
  std::erase_if(values, [](double value) { return std::isnan(value); });
  if (values.empty()) return {NAN, NAN};
  std::ranges::sort(values);
  const size_t tail = values.size() / 40;
  return {values[tail], values[values.size() - 1 - tail]};
}

std::vector<Observation> LawFit::largest_by_experts() const {
  std::vector<Observation> largest = runs;
  std::ranges::sort(largest, {},
                    [](const Observation& run) { return std::pair(run.experts, -run.flops); });
  largest.erase(std::ranges::unique(largest, {}, &Observation::experts).begin(), largest.end());
  return largest;
}

std::string LawFit::formula() const {
  const std::string size = concat("parameters^", fixed(law.alpha, 4));
  return concat("loss = ", fixed(law.e, 4), " + ", std::setprecision(5), law.a, " / ",
                varies_experts ? concat("(", size, " * experts^", fixed(law.gamma, 4), ")") : size,
                " + ", law.b, " / tokens^", fixed(law.beta, 4));
}

}  // namespace conclave
