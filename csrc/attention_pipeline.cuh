// What attention's three kernels share. A persistent block takes one job after another: it owns 128 rows
// of one head, and streams past them the tiles on the other side of the scores that those rows can see.
// One warp copies, and two warpgroups compute on 64 rows each. Scores are in units of log 2.
//
// Macros:
//   HEADS, GROUP   the query heads, and how many of them share a head of keys and values
#pragma once
#include "hopper_tiles.cuh"

constexpr int OWNED = 128, THREADS = 3 * WARPGROUP, CONSUMER_WARPS = 8;
constexpr float SCALE = DIM == 64 ? 0.125f : 0.08838834764831845f, SCALE_LOG2 = SCALE * 1.4426950408889634f;

struct Problem {
    int* jobs_taken;  // zero at the launch
    int batch_size, length;
    int section;  // heads whose jobs run together, so that their streamed tiles stay in L2

    int tiles() const { return (length + OWNED - 1) / OWNED; }
};

struct Job {
    int batch, head, first;  // `first` is negative once there are no more
    // For queries, each one's first key. For keys, each one's last query.
    int bounds[OWNED];
};

// The streamed tiles from `begin` up to `end`.
struct Steps {
    int begin, end;

    bool contain(int step) const { return begin <= step && step < end; }
};

// A job has OPERANDS owned tiles. There is room for the next job's too, and results leave through them.
template <bool OWNS_QUERIES, int OPERANDS, int STEP, int SLOTS>
struct Pipeline {
    // A warp releases a slot as one, unless its threads each read the slot's notes.
    static constexpr int RELEASES = OWNS_QUERIES ? CONSUMER_WARPS : 2 * WARPGROUP;

    Tile<OWNED> owned[2][OPERANDS];
    Tile<STEP> slots[SLOTS];
    Barrier job_ready[2], job_done[2], full[SLOTS], empty[SLOTS];
    Job jobs[2];

    void initialise() {
        if (threadIdx.x == 0) {
            for (int i = 0; i < 2; ++i) job_ready[i].expect_arrivals(32 + 1), job_done[i].expect_arrivals(2 * WARPGROUP);
            for (int i = 0; i < SLOTS; ++i) full[i].expect_arrivals(1), empty[i].expect_arrivals(RELEASES);
            publish_barriers();
        }
        __syncthreads();
    }

    // Those that `count` of a job's rows see.
    static Steps steps_of(const Job& job, int row, int count) {
        const int from = OWNS_QUERIES ? job.bounds[row] : job.first + row;
        const int to = OWNS_QUERIES ? job.first + row + count - 1 : job.bounds[row + count - 1];
        return {uniform(from) / STEP, uniform(to) / STEP + 1};
    }

    // The copying warp's side.
    struct Producer {
        Pipeline& pipeline;
        Cursor<2> turn;
        Cursor<SLOTS> cursor;
        int batch, head, first;
        Steps steps;

        // Takes a job and copies its owned tiles. Within a section, the jobs with the most work go first.
        bool next_job(const Problem& problem, const int* bounds, const TensorMap& one, const TensorMap& other) {
            constexpr int OWNED_HEADS = OWNS_QUERIES ? HEADS : HEADS / GROUP;
            const int tiles = problem.tiles(), sequences = problem.batch_size * OWNED_HEADS;
            Job& job = pipeline.jobs[turn.stage];
            Barrier& ready = pipeline.job_ready[turn.stage];
            pipeline.job_done[turn.stage].wait(turn.parity ^ 1);
            publish_to_copy_engine();  // the copies overwrite an earlier job's results
            const int left = sequences * tiles - 1 - uniform(lane() ? 0 : atomicAdd(problem.jobs_taken, 1));
            if (left < 0) {
                if (lane() == 0) job.first = -1, ready.arrive();
                ready.arrive();
                return false;
            }
            const int before = left / (problem.section * tiles) * problem.section, place = left - before * tiles;
            const int size = min(problem.section, sequences - before), sequence = before + place % size;
            batch = sequence / OWNED_HEADS, head = sequence % OWNED_HEADS;
            first = (OWNS_QUERIES ? place / size : tiles - 1 - place / size) * OWNED;
            if (lane() == 0) {
                job.batch = batch, job.head = head, job.first = first;
                ready.arrive_expecting(sizeof(pipeline.owned[0]));
#pragma unroll
                for (int i = 0; i < OPERANDS; ++i) copy_tile(pipeline.owned[turn.stage][i], ready, i ? other : one, batch, head, first);
            }
#pragma unroll
            for (int i = 0; i < OWNED / 32; ++i) {
                const int row = min(first + 32 * i + lane(), problem.length - 1);
                const int bound = __ldg(bounds + static_cast<long long>(batch) * problem.length + row);
                job.bounds[32 * i + lane()] = OWNS_QUERIES ? max(0, min(bound, row)) : bound;
            }
            __syncwarp();
            steps = steps_of(job, 0, OWNED);
            ready.arrive();
            turn.advance();
            return true;
        }

        // With `notes`, also copies a number for each of the tile's rows.
        void stream(const TensorMap& from, int head, int row, float (*notes)[STEP] = nullptr, const float* notes_from = nullptr) {
            pipeline.empty[cursor.stage].wait(cursor.parity ^ 1);
            if (lane() == 0) {
                Barrier& full = pipeline.full[cursor.stage];
                full.arrive_expecting(sizeof(Tile<STEP>) + (notes ? sizeof(*notes) : 0));
                copy_tile(pipeline.slots[cursor.stage], full, from, batch, head, row);
                if (notes) full.copy(notes[cursor.stage], notes_from, sizeof(*notes));
            }
            __syncwarp();
            cursor.advance();
        }
    };

    // A computing thread's side.
    struct Consumer {
        Pipeline& pipeline;
        const int warp_row = uniform(threadIdx.x / 32 - 4) * 16, group_row = warp_row / 64 * 64;
        Cursor<2> turn;
        Cursor<SLOTS> cursor;
        Steps steps, own_steps;  // the job's, and those that this warpgroup sees
        int first[2], last[2];   // the columns that this thread's rows see

        const Job& job() const { return pipeline.jobs[turn.stage]; }

        Tile<OWNED>& owned(int operand) const { return pipeline.owned[turn.stage][operand]; }

        int row(int which) const { return job().first + warp_row + lane() / 4 + 8 * which; }

        bool next_job() {
            pipeline.job_ready[turn.stage].wait(turn.parity);
            if (uniform(job().first) < 0) return false;
            steps = steps_of(job(), 0, OWNED), own_steps = steps_of(job(), group_row, 64);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int bound = job().bounds[row(i) - job().first];
                first[i] = OWNS_QUERIES ? bound : row(i), last[i] = OWNS_QUERIES ? row(i) : bound;
            }
            return true;
        }

        // Waits for the next streamed tile, and gives its slot.
        int take() {
            const int slot = cursor.stage;
            pipeline.full[slot].wait(cursor.parity);
            cursor.advance();
            return slot;
        }

        void release(int slot) {
            __syncwarp();
            if (RELEASES > CONSUMER_WARPS || lane() == 0) pipeline.empty[slot].arrive();
        }

        // ptxas would put off the arithmetic on `values` until after the next wait for products, which it is
        // meant to overlap. It moves nothing past a barrier's loop, and this barrier is open already.
        template <int COUNT>
        void finish_now(float (&values)[COUNT]) {
            hold(values);
            pipeline.job_ready[turn.stage].wait(turn.parity);
        }

        void skip_step() { release(take()), release(take()); }

        // To `out` [batch, seq, heads, dim], over the owned tile of `operand`.
        void store(bf16* out, int heads, int length, const float (&values)[DIM / 2], int operand) {
            const int row = job().first + warp_row;
            out += ((static_cast<long long>(job().batch) * length + row) * heads + job().head) * DIM;
            store_rows(out, heads * DIM, length - row, values, owned(operand), warp_row);
        }

        void finish_job() {
            pipeline.job_done[turn.stage].arrive();
            turn.advance();
        }
    };
};
