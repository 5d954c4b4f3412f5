"""Plans for the language models after Llama, and for the vision-language wrappers around them."""

from support import tiny_families
from support.tiny_plan import Plan

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "sliding_window": 6, "tie_word_embeddings": True, "num_hidden_layers": 4}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
# By model type: the start of its class's name, and what its config adds to Llama's.
DECODERS = {
    "gemma2": (
        "Gemma2",
        _GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3_text": (
        "Gemma3",
        _GEMMA | {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    ),
    "gemma4_text": (
        "Gemma4",
        _GEMMA
        | {"layer_types": _ALTERNATING, "global_head_dim": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320, "final_logit_softcapping": 5.0},
    ),
    "phi3": ("Phi3", {"pad_token_id": 0, "original_max_position_embeddings": 1024}),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", {"sliding_window": 6, "num_hidden_layers": 4, "rope_theta": 500000.0}),
    "granite": ("Granite", _GRANITE),
    "granitemoe": (
        "GraniteMoe",
        _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    ),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "head_dim": 32}),
    "gpt_oss": (
        "GptOss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 32}
        | {"sliding_window": 6, "attention_bias": True, "max_position_embeddings": 131072},
    ),
    "qwen3_5_text": ("Qwen3_5", _QWEN3_5),
    "qwen3_5_moe_text": ("Qwen3_5Moe", _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
# By model type: the start of its class's name, its language model, that one's prefix, and its vision tower's.
WRAPPERS = {
    "llava": ("Llava", "llama", "language_model.model.", "vision_tower"),
    "idefics3": ("Idefics3", "llama", "model.text_model.", "model.vision_model"),
    "gemma3": ("Gemma3", "gemma3_text", "language_model.model.", "vision_tower"),
    "gemma4": ("Gemma4", "gemma4_text", "model.language_model.", "model.vision_tower"),
    "qwen2_vl": ("Qwen2VL", "qwen2", "model.", "visual"),
    "qwen3_vl": ("Qwen3VL", "qwen3", "model.language_model.", "model.visual"),
    "qwen3_vl_moe": ("Qwen3VLMoe", "qwen3_moe", "model.language_model.", "model.visual"),
    "qwen3_5": ("Qwen3_5", "qwen3_5_text", "model.language_model.", "model.visual"),
}


def decoder(kind, overrides):
    """`stored` among the overrides is "fused", "transposed" or "one by one", for experts unlike the published ones."""
    name, own = DECODERS[kind]
    stored = overrides.pop("stored", None)
    config = {"model_type": kind, "architectures": [f"{name}ForCausalLM"], "tie_word_embeddings": False}
    plan = tiny_families.llama("llama", config | own | overrides)
    config = plan.files["config.json"]
    for index in range(config["num_hidden_layers"]):
        layer = _Layer(plan, config, index, stored)
        getattr(layer, kind.removesuffix("_text"), lambda: None)()
    if kind == "gemma4_text" and (size := config["hidden_size_per_layer_input"]):
        width = size * config["num_hidden_layers"]
        plan.layer("model.embed_tokens_per_layer", config["vocab_size"], width, bias=False)
        plan.layer("model.per_layer_model_projection", width, config["hidden_size"], bias=False)
        plan.norm("model.per_layer_projection_norm", size, bias=False)
    if kind.startswith(("gemma2", "gemma3", "qwen3_5")):  # their norms add one to the weight
        for tensor, (shape, _, deviation) in plan.draws.items():
            if tensor.endswith("norm.weight") and "linear_attn" not in tensor:
                plan.tensor(tensor, shape, deviation)
    return plan


class _Layer:
    """Changes one layer of a Llama into that of the model type that the method is named after."""

    def __init__(self, plan, config, index, stored):
        self.plan, self.c, self.index, self.stored, self.path = plan, config, index, stored, f"model.layers.{index}"
        self.width, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.head_dim = config.get("head_dim") or self.width // self.heads

    def drop(self, *names):
        prefixes = tuple(f"{self.path}.{name}." for name in names)
        self.plan.draws = {name: draw for name, draw in self.plan.draws.items() if not name.startswith(prefixes)}

    def linear(self, name, outputs, inputs=None, bias=False, gain=1.0):
        self.plan.layer(f"{self.path}.{name}", outputs, inputs or self.width, bias=bias, gain=gain)

    def tensor(self, name, shape, deviation, mean=0.0):
        self.plan.tensor(f"{self.path}.{name}", shape, deviation, mean)

    def norms(self, names, width=None):
        for name in names.split():
            self.plan.norm(f"{self.path}.{name}", width or self.width, bias=False)

    def mlp(self, path, size, names="gate_proj up_proj down_proj"):
        gate, up, down = (f"{path}.{name}" for name in names.split())
        self.linear(gate, size)
        self.linear(up, size)
        self.linear(down, self.width, size)

    def experts(self, path, router, stored, names="gate_proj up_proj down_proj", fused=None, gain=1.0):
        c, width, stored = self.c, self.width, self.stored or stored
        count, size = (
            c.get("num_experts") or c["num_local_experts"],
            c.get("moe_intermediate_size") or c["intermediate_size"],
        )
        self.linear(router, count, gain=2)
        if stored == "one by one":
            for expert in range(count):
                self.mlp(f"{path}.{expert}", size, names)
            return
        names = fused or (f"{path}.gate_up_proj", f"{path}.down_proj")
        for name, shape, own_gain in zip(names, ((2 * size, width), (width, size)), (gain, gain**-2), strict=True):
            self.tensor(name, (count, *shape[:: -1 if stored == "transposed" else 1]), own_gain * shape[1] ** -0.5)

    def gemma2(self):
        self.norms("pre_feedforward_layernorm post_feedforward_layernorm")

    def gemma3(self):
        self.gemma2()
        self.norms("self_attn.q_norm self_attn.k_norm", self.head_dim)

    def gemma4(self):
        c, is_full = self.c, self.c["layer_types"][self.index] == "full_attention"
        keys_are_values = is_full and c.get("attention_k_eq_v")
        self.head_dim = c["global_head_dim"] if is_full else self.head_dim
        self.gemma2()
        self.drop("self_attn")
        self.linear("self_attn.q_proj", self.heads * self.head_dim)
        self.tensor("self_attn.q_norm.weight", (self.head_dim,), 0.02, 0.2)  # as its scores are not scaled
        self.linear("self_attn.o_proj", self.width, self.heads * self.head_dim)
        if self.index < c["num_hidden_layers"] - c["num_kv_shared_layers"]:
            self.norms("self_attn.k_norm", self.head_dim)
            for name in "k" if keys_are_values else "kv":
                heads = c["num_global_key_value_heads" if keys_are_values else "num_key_value_heads"]
                self.linear(f"self_attn.{name}_proj", heads * self.head_dim)
        elif c["use_double_wide_mlp"]:
            self.mlp("mlp", 2 * c["intermediate_size"])
        self.tensor("layer_scalar", (1,), 0.1, 0.9)
        if size := c["hidden_size_per_layer_input"]:
            self.linear("per_layer_input_gate", size)
            self.linear("per_layer_projection", self.width, size)
            self.norms("post_per_layer_input_norm")
        if c.get("enable_moe_block"):
            self.experts("experts", "router.proj", "fused")
            self.tensor("router.scale", (self.width,), 1.0, 8.0)
            self.tensor("router.per_expert_scale", (c["num_experts"],), 0.2, 1.0)
            self.norms("post_feedforward_layernorm_1 post_feedforward_layernorm_2 pre_feedforward_layernorm_2")

    def phi3(self):
        self.drop("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        self.linear("self_attn.qkv_proj", (self.heads + 2 * self.c["num_key_value_heads"]) * self.head_dim)
        self.linear("mlp.gate_up_proj", 2 * self.c["intermediate_size"])

    def olmo2(self):
        self.drop("input_layernorm")
        self.norms("post_feedforward_layernorm self_attn.q_norm")
        self.norms("self_attn.k_norm", self.c["num_key_value_heads"] * self.head_dim)

    olmo3 = olmo2

    def granitemoe(self):
        self.drop("mlp")
        fused = None if self.stored else [f"block_sparse_moe.{side}_linear.weight" for side in ("input", "output")]
        router = "block_sparse_moe.router" if self.stored else "block_sparse_moe.router.layer"
        self.experts("block_sparse_moe.experts", router, "fused", fused=fused)

    def mixtral(self):
        self.drop("mlp")
        path = "mlp" if self.stored else "block_sparse_moe"
        self.experts(f"{path}.experts", f"{path}.gate", "one by one", "w1 w3 w2")

    def qwen3_moe(self):
        self.norms("self_attn.q_norm self_attn.k_norm", self.head_dim)
        if self.index not in self.c.get("mlp_only_layers", ()):
            self.drop("mlp")
            self.experts("mlp.experts", "mlp.gate", "one by one")

    def gpt_oss(self):
        count = self.c["num_local_experts"]
        self.drop("mlp")
        self.experts("mlp.experts", "mlp.router", "transposed", gain=3.0)  # large enough to be clamped
        self.tensor("mlp.router.bias", (count,), 0.3)
        self.tensor("mlp.experts.gate_up_proj_bias", (count, 2 * self.c["intermediate_size"]), 0.3)
        self.tensor("mlp.experts.down_proj_bias", (count, self.width), 0.1)
        self.tensor("self_attn.sinks", (self.heads,), 1.0, 1.0)

    def qwen3_5(self):
        c = self.c
        if c["layer_types"][self.index] == "full_attention":
            self.norms("self_attn.q_norm self_attn.k_norm", self.head_dim)
            self.linear("self_attn.q_proj", 2 * self.heads * self.head_dim)
            return
        heads, values = c["linear_num_value_heads"], c["linear_num_value_heads"] * c["linear_value_head_dim"]
        channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
        self.drop("self_attn")
        for name, size in (("qkv", channels), ("z", values), ("a", heads), ("b", heads)):
            self.linear(f"linear_attn.in_proj_{name}", size)
        self.linear("linear_attn.out_proj", self.width, values)
        self.tensor("linear_attn.conv1d.weight", (channels, 1, c.get("linear_conv_kernel_dim", 4)), 0.5)
        self.tensor("linear_attn.A_log", (heads,), 1.0, -2.0)
        self.tensor("linear_attn.dt_bias", (heads,), 0.5)
        self.norms("linear_attn.norm", c["linear_value_head_dim"])

    def qwen3_5_moe(self):
        self.qwen3_5()
        self.drop("mlp")
        self.experts("mlp.experts", "mlp.gate", "fused")
        self.mlp("mlp.shared_expert", self.c["shared_expert_intermediate_size"])
        self.linear("mlp.shared_expert_gate", 1)


def wrapper(kind, overrides):
    """Its vision tower is one matrix. transformers makes up the others, which text does not reach."""
    name, inner, prefix, tower = WRAPPERS[kind]
    if "_vl" in kind:
        sections = [2, 3, 3] if kind == "qwen2_vl" else [6, 5, 5]
        overrides = {
            "rope_scaling": {"type": "mrope" if kind == "qwen2_vl" else "default", "mrope_section": sections}
        } | overrides
    if kind == "qwen3_vl_moe":
        overrides = {"stored": "transposed", "moe_intermediate_size": 96} | overrides
    text = decoder(inner, overrides) if inner in DECODERS else tiny_families.llama(inner, overrides)
    text_config = {key: value for key, value in text.files["config.json"].items() if key != "architectures"}
    if "_vl" in kind:
        text_config["model_type"] = f"{kind}_text"
    config = text_config if kind == "qwen2_vl" else {"text_config": text_config | {"pad_token_id": 0}}
    vision = _QWEN_VISION if kind.startswith("qwen") else None if kind == "gemma4" else _VISION
    config |= {"model_type": kind, "architectures": [f"{name}ForConditionalGeneration"], "vision_config": vision}
    config |= {"tie_word_embeddings": text_config["tie_word_embeddings"]}
    plan = Plan(files=text.files | {"config.json": config})
    head = "language_model.lm_head" if prefix.startswith("language_model") else "lm_head"
    for tensor, draw in text.draws.items():
        plan.draws[tensor.replace("lm_head", head) if "lm_head" in tensor else tensor.replace("model.", prefix, 1)] = (
            draw
        )
    plan.layer(f"{tower}.projection", 64, 64, bias=False)
    return plan
