"""Every sentence that an incident gives as its fix.

Each belongs to a cause, never to an op's name, and tests/diagnosis/test_advice.py follows each one and sees the fault
gone, or says why it does not. A cause that is not known gets none.
"""

# Values that came from outside the step.
REPAIR_SAMPLES = "repair or drop these samples where they are loaded, or mask them before any arithmetic."
REPAIR_OUTSIDER = "repair the tensor that this line takes from its surroundings."
NORMALISE_ENTRY = "scale {name} to about 1 where it is loaded."
INITIALISE_WEIGHT = "initialise it, or load sound values into it. torch.empty leaves whatever was in memory."
LOWER_THE_RATE = "lower the learning rate, and go back to a checkpoint from before the weights grew."
ALLOCATE_ZEROS = "allocate it with torch.zeros, or write every element before it is read."
DROP_UNLABELLED = (
    "drop the examples that have no label. Usually truncation has cut the answer off, so raise max_length, or the "
    "code that masks the prompt masks everything."
)

# Values that do not fit.
COMPUTE_IN_FP32 = (
    "compute this in fp32 until the values are small again: under torch.autocast(..., enabled=False), with .float() "
    "on its inputs and layers."
)
BOUND_THE_EXPONENT = "keep the exponent below {limit:.0f}: subtract its maximum first, as softmax does, or clamp it."
KEEP_BUFFER_IN_FP32 = "keep the buffer in fp32: call .float() on its layer after model.half()."
REMOVE_AUTOCAST = "remove torch.autocast and casts to {dtype} from the loss function and the model, and use precision=."
GATHER_WIDER = (
    "use param_dtype=torch.bfloat16, or shard that layer by itself with param_dtype=torch.float32 and "
    "output_dtype=torch.float16."
)
SMALLER_MICRO_BATCHES = "use smaller micro-batches, or follow the fix of the incident that promoted them."

# Masks.
FILL_THE_MASK = (
    "fill the mask in once, after all arithmetic on the scores: x.masked_fill(hidden, torch.finfo(x.dtype).min)."
)
MASK_BEFORE_EXP = "mask before the exp: x.masked_fill(hidden, -torch.inf).exp()."
MASK_THE_INPUT = "mask the input of {op} too: give it torch.where(used, x, 1.0) in place of x."
UNMASK_ONE = "leave each row one unmasked entry, or use safetrain.ops.masked_softmax."
SELECT_THE_INFINITY = "select with torch.where instead of multiplying an infinity by 0, or mask with a finite number."
SMALLER_CONSTANT = "use a smaller constant, or compute this in float64, with .double() on the tensor."
FINITE_CONSTANT = "use a finite number in its place."

# Rounding that ends at a pole, or outside a domain.
LARGER_EPS = "use an eps that {dtype} can hold and divide by, such as 1e-3."
WIDER_MARGIN = "take the margin from the dtype: 1 - torch.finfo(x.dtype).eps."
FROM_LOGITS = "start from the logits: logsigmoid(x) for log(p), logsigmoid(-x) for log(1 - p), or log_softmax(x)."
SUBTRACT_FIRST = "subtract before squaring: safetrain.ops.norm(a - b) for a distance, safetrain.ops.std for a spread."

# Rounding that fails nothing, and spoils the result.
KEEP_THE_NUMBERS = (
    "keep these numbers as integers or in fp32: do not cast them, or let autocast do so, until their small differences "
    "have been used."
)
DROP_THE_CAST = "remove the cast to half precision, and compute these lines from fp32 values."
WIDEN_THE_INPUTS = "call .float() on the inputs of these lines. It is too late to widen their results."
LEAVE_AUTOCAST = (
    "compute these lines under torch.autocast(..., enabled=False), with no cast to half precision, and call .float() "
    "on their inputs and layers."
)
SUBTRACT_THE_OFFSET = "subtract the offset in fp32 first, or compute this input in fp32, outside autocast."
WIDEN_THE_AVERAGE = "keep it in fp32: leave it out of model.to(...), and do not cast what is added to it."
CLEAR_THE_CAST_CACHE = "call torch.clear_autocast_cache() after each change to the weights."
CHANGE_A_COPY = "make that change to a copy, or keep a copy of the tensor and restore it from that."
WIDEN_THE_STORED = "keep it in fp32: build it after model.to(...), and compute with it in fp32, outside autocast."
WIDEN_THE_LOADED = "leave it in fp32 or as integers where it is loaded, and compute with it in fp32, outside autocast."

# Poles and domains.
SAFE_STD = "use safetrain.ops.std in place of the root of a variance. An eps outside the root does not help."
SAFE_SQRT = "use safetrain.ops.sqrt, whose derivative at 0 is 0."
SAFE_LOG = "use safetrain.ops.log, which is finite at 0."
SAFE_DIVIDE = "use safetrain.ops.divide, which gives 0 there, or add an eps to the denominator."
SAFE_ACOS = "use safetrain.ops.acos, which has a finite derivative at -1 and 1."
KEEP_POSITIVE = "keep the input of {op} above 0, with softplus or clamp(min={floor:g})."
KEEP_INSIDE_ONE = "clamp the input of {op} to between -1 + eps and 1 - eps, with eps = torch.finfo(x.dtype).eps."
AWAY_FROM_THE_ORIGIN = "keep the two inputs from nearing 0 together: set the second to {floor:g} where both are less."
FLOOR_THE_INPUT = "keep the {operand} of {op} at least {floor:g} from 0, with an eps or a clamp."
LARGER_NORM_EPS = "raise the eps of {op} to 1e-3."

# Reductions over too little.
SAFE_MEAN = "skip empty selections, or use safetrain.ops.masked_mean."
SAFE_STATISTIC = "use safetrain.ops.{op}, which stays finite there."
SAFE_CROSS_ENTROPY = "drop samples that have no target, or use safetrain.ops.cross_entropy."
SHORTER_TARGETS = "drop samples whose target is too long for their input, or pass zero_infinity=True."

# Matrices.
PART_THE_VALUES = (
    "leave such samples out, or part the values: add a diagonal of distinct numbers, about 1e-3 of the matrix's size."
)
SCALE_THE_JITTER = "add a jitter that grows with the matrix: (1e-3 * a.diagonal().mean() + 1e-6) times the identity."
IGNORE_THE_SIGN = "where the sign does not matter, as in a flow, use torch.linalg.slogdet(a).logabsdet."
PSEUDO_INVERSE = "use torch.linalg.pinv, which accepts a singular matrix."

# Gradients.
SMALLER_LOSS = "scale the loss down: every gradient shrinks with it."
LOWER_FIXED_SCALE = "lower the loss scale, which is fixed at {scale:g}, or let it adapt."
LOSS_NEAR_ONE = "compute the loss in units that bring it near 1, or avoid the saturating op that shrinks the gradient."
CHECK_THE_HOOK = "check the hook."

# Weights that get no gradient.
CONNECT_THE_LOSS = "look for detach(), no_grad() or torch.tensor(loss), and check that the optimizer is this model's."
CONNECT_THE_LAYER = (
    "look for detach(), no_grad() or an unused output. If it is meant, call requires_grad_(False) on it."
)
FIND_THE_DEAD_END = (
    "look for a clamp, a dead ReLU, a saturated or rounding op, or a factor of 0 on the way to the loss."
)
FREEZE_THE_UNUSED = "if it is meant, call requires_grad_(False) on {which} alone."
OPTIMIZE_OR_FREEZE = (
    "give them to the optimizer, or call requires_grad_(False) on them if they are meant to stay as they are."
)
CREATE_THE_OPTIMIZER_LAST = "create the optimizer after replacing layers. Otherwise, " + OPTIMIZE_OR_FREEZE

# Updates that move nothing.
KEEP_MODEL_IN_FP32 = "keep the model in fp32 and let precision= do the casting."
DO_WITHOUT_MASTERS = "use an optimizer with stochastic rounding or Kahan summation, or smaller micro-batches."
BF16_WITHOUT_MASTERS = "store the weights in bf16, and " + DO_WITHOUT_MASTERS
CHECK_THE_OPTIMIZER = (
    "check that its step() is not held back, and that it was made for this model's present parameters."
)

# Spikes and divergence.
CHECK_THE_BATCH = "check this batch's inputs and targets. If they are sound, lower the learning rate."
CHECK_THE_FIRST_BATCH = "check that batch's targets."
FIND_THE_STEEP_OP = "look for a root, a log or a division near 0, in that layer or just after it."
LOWER_THE_RATE_OR_CLIP = "lower the learning rate, and clip the gradients if you do not yet."
CHECK_THESE_STEPS = (
    "check the batches of these steps, lower the learning rate, and clip the gradients if you do not yet."
)
RESUME_FROM_BEFORE = "lower the learning rate, and resume from a checkpoint from before step {step}."

# Damaged weights and optimizer state.
CHECK_THE_UPDATE = "check the learning rate, eps and any write through .data, then go back to a checkpoint."
FIND_THE_WRITER = "find what wrote to the state or the file it came from."
FIND_THE_WRITER_SOONER = FIND_THE_WRITER + " GuardedAdam checks on every step."
RELOAD_EVERYTHING = (
    "remove the cause of that error, then load the model, the optimizer and the Guard from a checkpoint."
)
SAME_ON_ALL_RANKS = "make every change to the weights, the learning rate and the optimizer on all ranks alike."

# Errors that fp32 cures.
MATCH_DTYPES = "give {op} one dtype: cast its other inputs with .to(x.dtype), where x is its first."
CUSTOM_BACKWARD = "decorate the function's forward with torch.amp.custom_fwd, and its backward with custom_bwd."
RUN_IN_FP32 = "run this line under torch.autocast(..., enabled=False), with .float() on its inputs."
LOGITS_FOR_BCE = "use binary_cross_entropy_with_logits on the logits, or safetrain.ops.binary_cross_entropy."

# Kernels.
OTHER_ATTENTION_BACKEND = "call it under torch.nn.attention.sdpa_kernel([{backends}])."
DO_NOT_COMPILE = "leave out torch.compile, or put torch.compiler.disable on the part that it gets wrong."
LEAVE_OUT_OF_FLOAT8 = "give convert_to_float8_training a module_filter_fn that is false for the names in {layers}."
USE_THE_INCOMING_GRADIENT = "multiply each gradient that backward returns by the gradient that it is given."

# Faults that a replay cannot find.
MAKE_REPLAYABLE = "draw random numbers from torch's global generators, and keep state that a step changes in buffers."
DETECT_ANOMALY = "run the batch under torch.autograd.detect_anomaly, which names the op whose gradient is NaN."
USE_A_GUARD = "give the step to a safetrain.Guard, which can run all of it again."
LEAVE_THE_BATCH = "write x = x / 255 and not x /= 255. From now on the Guard keeps a copy of each batch."
CHANGE_IT_AFTERWARDS = "make that change after the step, if it was applied."

# Making a promotion permanent.
PERMANENT_PART = (
    "run it under torch.autocast({device!r}, enabled=False), with no autocast or cast to half inside, and call "
    ".float() on its inputs and on the half-precision layers that it uses"
)
PERMANENT_PART_OF_HALF_MODEL = PERMANENT_PART + ". Set precision={precision!r}, so that later layers accept its output"
PERMANENT_EVERYTHING = (
    "use precision='fp32', with no autocast or cast to half, and call .float() on every model and input that is in "
    "half precision"
)
PERMANENT_PART_SHARDED = (
    "call fully_shard on it with MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype={dtype})"
)
PERMANENT_EVERYTHING_SHARDED = "give the MixedPrecisionPolicy a wider param_dtype, and leave out precision="
