// SOFTMAX, or else a layer or RMS norm, along the steps of x[line, step, column]. A team takes each.
// With one column the steps are vectors of a row, and otherwise each lane is a column of its own.

#ifdef COLUMNS
#define KEPT(value, neutral) (value)
#define OVER_ALL(COMBINE, value) BY_TEAM(COMBINE, value)
#else
#define KEPT(value, neutral) \
    (lane_numbers() < (V)((T)(length - step * LANES)) ? (value) : (V)(neutral))
#define OVER_ALL(COMBINE, value) BY_TEAM(COMBINE, value) ACROSS_LANES(COMBINE, value)
#endif

#define EACH_STEP for (int step = seat.member; step < steps; step += teams.s0)
// In blocks, which keep rounding errors from piling up.
#define SUM(total, statements, term)                                                    \
    V total = (V)(0);                                                                   \
    for (int first = seat.member; first < steps; first += 64 * teams.s0) {              \
        V part = (V)(0);                                                                \
        for (int step = first; step < min(steps, first + 64 * teams.s0); step += teams.s0) { \
            statements;                                                                 \
            part += KEPT(term, 0);                                                      \
        }                                                                               \
        total += part;                                                                  \
    }                                                                                   \
    OVER_ALL(SUMMED, total)

// sizes: the length, the steps, and the distances between lines and between steps.
// options: whether to subtract the mean, to scale, and to add an offset.
kernel void rows(global const T* x, global T* y, global const T* scale,
                           global const T* offset, int4 teams, int4 sizes, int4 options, T epsilon) {
    TEAM_MEMORY(V)
    const Seat seat = seat_of(teams);
    const int length = sizes.s0, steps = seat.is_idle ? 0 : sizes.s1, apart = sizes.s3;
    x += seat.line * sizes.s2 + seat.column * LANES;
    y += seat.line * sizes.s2 + seat.column * LANES;
#ifdef SOFTMAX
    V top = (V)(-INFINITY);
    EACH_STEP {
        const V value = KEPT(READ(x + step * apart), -INFINITY);
        top = LARGER(top, value);
    }
    OVER_ALL(LARGER, top)
    SUM(total, const V power = exp(READ(x + step * apart) - top); WRITE(y + step * apart, power), power)
    EACH_STEP WRITE(y + step * apart, READ(y + step * apart) / total);
#else
    const int summed = options.s0 ? steps : 0;
    V mean;
    {
        const int steps = summed;
        SUM(total, , READ(x + step * apart))
        mean = total / (T)length;
    }
    SUM(squares, const V centred = READ(x + step * apart) - mean, centred * centred)
    const V factor = (V)(1) / sqrt(squares / (T)length + epsilon);
    EACH_STEP {
        V value = (READ(x + step * apart) - mean) * factor;
        if (options.s1) value *= READ(scale + step * apart);
        if (options.s2) value += READ(offset + step * apart);
        WRITE(y + step * apart, value);
    }
#endif
}
