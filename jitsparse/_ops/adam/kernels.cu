// A thread for each element of the gradient. The last six arguments are the bits of doubles.
template <typename Real, typename Moment>
__global__ void update_rows(Real* weight, Moment* first, Moment* second, const int64* rows,
                            const Real* grad, int64 n_rows, int64 count, int64 width,
                            int64 first_rate, int64 second_rate, int64 eps, int64 step_size,
                            int64 sign, int64 decay) {
  using Sum = decltype(Real() * 1.0f);
  const auto real = [](int64 bits) { return Sum(__longlong_as_double(bits)); };
  FOR_EACH(i, count * width) {
    const int64 row = rows[i / width], at = row * width + i % width;
    if (!in_range(row, n_rows)) continue;
    const Sum g = real(sign) * Sum(grad[i]), old_m = Sum(first[at]), old_v = Sum(second[at]);
    const Sum m = old_m + (g - old_m) * real(first_rate);
    const Sum v = old_v + (g * g - old_v) * real(second_rate);
    first[at] = Moment(m);
    second[at] = Moment(v);
    const Sum old = Sum(weight[at]), step = real(step_size) * (m / (sqrt(v) + real(eps)));
    weight[at] = Real(old - (real(decay) * old + step));
  }
}
