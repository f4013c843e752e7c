// A Llama decoder of SmolLM2-135M's shapes, written to be read. Weights are bfloat16, and all else
// is float. Every workgroup has 256 threads, and `blockIdx.y` is the row: one token of one sequence.

using bf16 = unsigned short;
using u32 = unsigned;

constexpr int HIDDEN = 576, INNER = 1536, VOCABULARY = 49152;
constexpr int HEAD = 64, HEADS = 9, KV_HEADS = 3;
constexpr int PAGE_TOKENS = 16, MAX_PAGES = 8, MAX_TOKENS = 64;
constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr u32 END = 2;

struct Cached {
  float keys[KV_HEADS][HEAD], values[KV_HEADS][HEAD];
};

struct Row {
  Cached* pages[MAX_PAGES];  // Each is a `Cached[layers][PAGE_TOKENS]`.
  u32 token, position;
  u32 is_running, generated;

  __device__ Cached& cached(u32 layer, u32 at) const {
    return pages[at / PAGE_TOKENS][layer * PAGE_TOKENS + at % PAGE_TOKENS];
  }
};

__device__ float widen(bf16 value) { return __uint_as_float(u32(value) << 16); }
__device__ int lane() { return threadIdx.x % 32; }
__device__ int warp() { return blockIdx.x * WARPS + threadIdx.x / 32; }

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// One warp multiplies one line of a matrix by `x`.
__device__ float dot(const bf16* matrix, int line, const float* x, int width) {
  float sum = 0;
#pragma unroll 3
  for (int i = 2 * lane(); i < width; i += 64) {
    ushort2 pair = *(const ushort2*)&matrix[line * width + i];
    sum += widen(pair.x) * x[i] + widen(pair.y) * x[i + 1];
  }
  return warp_sum(sum);
}

// RMS-normalizes this row of `x` into shared memory.
__device__ const float* normalize(const float* x, const bf16* gain) {
  __shared__ float out[HIDDEN];
  x += blockIdx.y * HIDDEN;
  float squares = 0;
  for (int i = lane(); i < HIDDEN; i += 32) squares += x[i] * x[i];
  float scale = rsqrtf(warp_sum(squares) / HIDDEN + 1e-5f);
  for (int i = threadIdx.x; i < HIDDEN; i += THREADS) out[i] = x[i] * scale * widen(gain[i]);
  __syncthreads();
  return out;
}

extern "C" __global__ void embed(const Row* rows, const bf16* table, float* x) {
  const bf16* line = &table[rows[blockIdx.y].token * HIDDEN];
  for (int i = threadIdx.x; i < HIDDEN; i += THREADS) x[blockIdx.y * HIDDEN + i] = widen(line[i]);
}

// Each warp makes the two elements of one head that rotate together. Keys and values go to the cache.
extern "C" __global__ void project_qkv(const Row* rows, u32 layer, const float* x, const bf16* gain,
                                       const bf16* wq, const bf16* wk, const bf16* wv, float* q) {
  const Row& row = rows[blockIdx.y];
  if (!row.is_running) return;
  const float* normal = normalize(x, gain);
  int head = warp() / 32, i = warp() % 32;
  float angle = row.position * powf(100000.0f, -i / 32.0f);
  const bf16* matrix = wq;
  float* out = &q[blockIdx.y * HIDDEN];
  if (head >= HEADS + KV_HEADS) {
    matrix = wv, out = row.cached(layer, row.position).values[0], head -= HEADS + KV_HEADS, angle = 0;
  } else if (head >= HEADS) {
    matrix = wk, out = row.cached(layer, row.position).keys[0], head -= HEADS;
  }
  int line = head * HEAD + i;
  float low = dot(matrix, line, normal, HIDDEN), high = dot(matrix, line + 32, normal, HIDDEN);
  if (lane() != 0) return;
  out[line] = low * cosf(angle) - high * sinf(angle);
  out[line + 32] = high * cosf(angle) + low * sinf(angle);
}

// One workgroup for each head, which it replaces in `q` with what that head attends to.
extern "C" __global__ void attend(const Row* rows, u32 layer, float* q) {
  __shared__ float scores[MAX_PAGES * PAGE_TOKENS];
  const Row& row = rows[blockIdx.y];
  if (!row.is_running) return;
  float* head = &q[blockIdx.y * HIDDEN + blockIdx.x * HEAD];
  int shared_head = blockIdx.x / (HEADS / KV_HEADS), count = row.position + 1;
  for (int at = threadIdx.x / 32; at < count; at += WARPS) {
    const float* key = row.cached(layer, at).keys[shared_head];
    float score = warp_sum(head[lane()] * key[lane()] + head[lane() + 32] * key[lane() + 32]);
    if (lane() == 0) scores[at] = score * rsqrtf(HEAD);
  }
  __syncthreads();
  if (threadIdx.x >= HEAD) return;
  float highest = scores[0], total = 0, sum = 0;
  for (int at = 1; at < count; at++) highest = fmaxf(highest, scores[at]);
  for (int at = 0; at < count; at++) {
    float weight = expf(scores[at] - highest);
    total += weight;
    sum += weight * row.cached(layer, at).values[shared_head][threadIdx.x];
  }
  head[threadIdx.x] = sum / total;
}

extern "C" __global__ void project_add(const float* in, u32 width, const bf16* matrix, float* x) {
  float sum = dot(matrix, warp(), &in[blockIdx.y * width], width);
  if (lane() == 0) x[blockIdx.y * HIDDEN + warp()] += sum;
}

extern "C" __global__ void swiglu(const float* x, const bf16* gain, const bf16* gate, const bf16* up,
                                  float* out) {
  const float* normal = normalize(x, gain);
  float a = dot(gate, warp(), normal, HIDDEN), b = dot(up, warp(), normal, HIDDEN);
  if (lane() == 0) out[blockIdx.y * INNER + warp()] = a / (1 + expf(-a)) * b;
}

extern "C" __global__ void unembed(const float* x, const bf16* gain, const bf16* table, float* logits) {
  float logit = dot(table, warp(), normalize(x, gain), HIDDEN);
  if (lane() == 0) logits[blockIdx.y * VOCABULARY + warp()] = logit;
}

// Takes the likeliest token and moves the row on to it. The host sees it at once in the row's line
// of `tokens`, plus one since zero means none yet. The last row to end clears `running`.
extern "C" __global__ void pick(Row* rows, const float* logits, volatile u32* tokens,
                                u32* running) {
  __shared__ u32 candidates[THREADS];
  Row& row = rows[blockIdx.y];
  if (!row.is_running) return;
  logits += blockIdx.y * VOCABULARY;
  u32 best = threadIdx.x;
  float highest = logits[best];
  for (u32 token = best + THREADS; token < VOCABULARY; token += THREADS) {
    if (logits[token] > highest) highest = logits[token], best = token;
  }
  for (int half = THREADS / 2; half > 0; half /= 2) {
    candidates[threadIdx.x] = best;
    __syncthreads();
    u32 other = candidates[threadIdx.x ^ half];
    if (logits[other] > logits[best]) best = other;
    __syncthreads();
  }
  if (threadIdx.x != 0) return;
  tokens[blockIdx.y * MAX_TOKENS + row.generated++] = best + 1;
  row.token = best;
  row.position++;
  row.is_running = best != END && row.generated < MAX_TOKENS;
  if (row.is_running) return;
  __threadfence();  // Of two rows that end together, one sees that the other has.
  for (int other = 0; other < gridDim.y; other++) {
    if (((volatile Row*)rows)[other].is_running) return;
  }
  *running = 0;
}
