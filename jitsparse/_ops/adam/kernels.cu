// A thread for each element of the gradient, which has `count` rows.
template <typename Real, typename Moment>
__global__ void update_rows(Real* weight, Moment* first, Moment* second, const int64* rows,
                            const Real* grad, int64 n_rows, int64 count, int64 width,
                            float64 first_rate, float64 second_rate, float64 eps,
                            float64 step_size, float64 sign, float64 decay) {
  using Sum = decltype(Real() * 1.0f);
  FOR_EACH(i, count * width) {
    const int64 row = rows[i / width], at = row * width + i % width;
    if (!in_range(row, n_rows)) continue;
    const Sum g = Sum(sign) * Sum(grad[i]), old_m = Sum(first[at]), old_v = Sum(second[at]);
    const Sum m = old_m + (g - old_m) * Sum(first_rate);
    const Sum v = old_v + (g * g - old_v) * Sum(second_rate);
    first[at] = Moment(m);
    second[at] = Moment(v);
    const Sum old = Sum(weight[at]), step = Sum(step_size) * (m / (sqrt(v) + Sum(eps)));
    weight[at] = Real(old - (Sum(decay) * old + step));
  }
}
