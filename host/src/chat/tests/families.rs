//! Templates with the structure of each family's, and the text of the same calls in each.

/// `f(zip="3.10", n=7)`, and `g()` where a turn may have two calls.
pub(super) const CALLS: &str = r#"f{"zip":"3.10","n":7}g{}"#;

pub(super) struct Sample {
    pub name: &'static str,
    /// What the template does for each `call` of a message.
    call: &'static str,
    around: [&'static str; 2],
    pub text: &'static str,
}

impl Sample {
    pub fn named(name: &str) -> &'static Self {
        SAMPLES.iter().find(|sample| sample.name == name).unwrap()
    }

    pub fn has_one_call(&self) -> bool {
        ["llama", "gpt-oss"].contains(&self.name)
    }

    pub fn template(&self) -> String {
        let Self { name, call, around: [begin, end], .. } = self;
        let offer = if name.starts_with("deepseek") { "" } else { "{{ tools | length }}" };
        format!(
            "{offer}{{% for m in messages %}}[{{{{ m.role }}}}]{{{{ m.tool_call_id }}}}{{{{ m.content }}}}\
             {{% if m.tool_calls %}}{begin}{{% for call in m.tool_calls %}}\
             {{% set name = call.function.name %}}{{% set arguments = call.function.arguments %}}\
             {call}{{% endfor %}}{end}{{% endif %}}{{% endfor %}}[assistant]"
        )
    }
}

const DSML_CALL: &str = "<｜DSML｜invoke name=\"{{ name }}\">\n{% for k, v in arguments.items() %}<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ v }}</｜DSML｜parameter>\n{% else %}{{ '\n' }}{% endfor %}</｜DSML｜invoke>\n";

pub(super) const SAMPLES: [Sample; 17] = [
    Sample {
        name: "hermes",
        call: "{{ '\n' if not loop.first }}<tool_call>\n{\"name\": \"{{ name }}\", \"arguments\": {{ arguments | tojson }}}\n</tool_call>",
        around: ["", ""],
        text: "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"zip\": \"3.10\", \"n\": 7}}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    },
    Sample {
        name: "qwen3-coder",
        call: "{{ '\n' if not loop.first }}<tool_call>\n<function={{ name }}>\n{% for k, v in arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        around: ["", ""],
        text: "<tool_call>\n<function=f>\n<parameter=zip>\n3.10\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    },
    Sample {
        name: "glm-4.6",
        call: "{{ '\n' if not loop.first }}<tool_call>{{ name }}\n{% for k, v in arguments.items() %}<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n{% endfor %}</tool_call>",
        around: ["", ""],
        text: "<tool_call>f\n<arg_key>zip</arg_key>\n<arg_value>3.10</arg_value>\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
    },
    Sample {
        name: "glm-4.7",
        call: "<tool_call>{{ name }}{% for k, v in arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
        around: ["", ""],
        text: "<tool_call>f<arg_key>zip</arg_key><arg_value>3.10</arg_value><arg_key>n</arg_key><arg_value>7</arg_value></tool_call><tool_call>g</tool_call>",
    },
    Sample {
        name: "minimax-m2",
        call: "<invoke name=\"{{ name }}\">\n{% for k, v in arguments.items() %}<parameter name=\"{{ k }}\">{{ v }}</parameter>\n{% endfor %}</invoke>\n",
        around: ["<minimax:tool_call>\n", "</minimax:tool_call>"],
        text: "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"zip\">3.10</parameter>\n<parameter name=\"n\">7</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
    },
    Sample {
        name: "granite-3",
        call: "{{ ', ' if not loop.first }}{{ call.function | tojson }}",
        around: ["<|tool_call|>[", "]"],
        text: r#"<|tool_call|>[{"name": "f", "arguments": {"zip": "3.10", "n": 7}}, {"name": "g", "arguments": {}}]"#,
    },
    Sample {
        name: "llama",
        call: "{% if loop.length > 1 %}{{ raise_exception('one call') }}{% elif builtin %}<|python_tag|>{% endif %}{\"name\": \"{{ name }}\", \"parameters\": {{ arguments | tojson }}}",
        around: ["", ""],
        text: r#"{"name": "f", "parameters": {"zip": "3.10", "n": 7}}"#,
    },
    Sample {
        name: "mistral-nemo",
        call: "{{ ', ' if not loop.first }}{{ call.function | tojson }}",
        around: ["[TOOL_CALLS][", "]"],
        text: r#"[TOOL_CALLS][{"name": "f", "arguments": {"zip": "3.10", "n": 7}}, {"name": "g", "arguments": {}}]"#,
    },
    Sample {
        name: "ministral",
        call: "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}",
        around: ["", ""],
        text: r#"[TOOL_CALLS]f[ARGS]{"zip": "3.10", "n": 7}[TOOL_CALLS]g[ARGS]{}"#,
    },
    Sample {
        name: "mistral-3.2",
        call: "{% if call.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}",
        around: ["", ""],
        text: r#"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"zip": "3.10", "n": 7}[TOOL_CALLS]g[CALL_ID]A1B2C3D4E[ARGS]{}"#,
    },
    Sample {
        name: "deepseek-v3",
        call: "{{ '\n' if not loop.first }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name + '\n```json\n' + arguments }}\n```<｜tool▁call▁end｜>",
        around: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        text: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"zip\": \"3.10\", \"n\": 7}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Sample {
        name: "deepseek-v3.1",
        call: "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>{{ arguments | tojson }}<｜tool▁call▁end｜>",
        around: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        text: r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"zip": "3.10", "n": 7}<｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    },
    Sample {
        name: "dsml-v3.2",
        call: DSML_CALL,
        around: ["{{ '\n\n' }}<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"],
        text: "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"zip\" string=\"true\">3.10</｜DSML｜parameter>\n<｜DSML｜parameter name=\"n\" string=\"false\">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    },
    Sample {
        name: "dsml-v4",
        call: DSML_CALL,
        around: ["{{ '\n\n' }}<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"],
        text: "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"zip\" string=\"true\">3.10</｜DSML｜parameter>\n<｜DSML｜parameter name=\"n\" string=\"false\">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    },
    Sample {
        name: "kimi",
        call: "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ arguments | tojson }}<|tool_call_end|>",
        around: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        text: r#"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"zip": "3.10", "n": 7}<|tool_call_end|><|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"#,
    },
    Sample {
        name: "lfm2",
        call: "{{ ', ' if not loop.first }}{{ name }}({% for k, v in arguments.items() %}{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}{% endfor %})",
        around: ["<|tool_call_start|>[", "]<|tool_call_end|>"],
        text: r#"<|tool_call_start|>[f(zip="3.10", n=7), g()]<|tool_call_end|>"#,
    },
    Sample {
        name: "gpt-oss",
        call: "{% if loop.first %} to=functions.{{ name }}<|channel|>commentary json<|message|>{{ arguments | tojson }}{% endif %}",
        around: ["", ""],
        text: r#" to=functions.f<|channel|>commentary json<|message|>{"zip": "3.10", "n": 7}"#,
    },
];
