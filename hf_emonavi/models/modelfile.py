"""An Ollama Modelfile. Ollama reads no Jinja, so its template is made from what the trained one writes."""

import json
import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.messages import Message
from hf_emonavi.data.template import MARK, Dialect, Template
from hf_emonavi.errors import UserError

# Between two messages stands text that depends only on their roles. `answer` follows the last of the user's.
CHAT = (
    "{opening}{{{{ range $at, $message := .Messages }}}}"
    '{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
    "{{{{ if eq (len (slice $.Messages $at)) 1 }}}}{answer}{{{{ else }}}}{after_user}{{{{ end }}}}"
    '{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_reply}{{{{ end }}}}{{{{ end }}}}'
)


def modelfile(file: str, tokenizer: PreTrainedTokenizerBase, chat: bool, stops: Sequence[int]) -> str:
    """The tokenizer's template has the trained system prompt as its default."""
    lines = [f"FROM ./{file}", f'TEMPLATE """{_template(tokenizer) if chat else "{{ .Prompt }}"}"""']
    words = tokenizer.convert_ids_to_tokens(list(stops))
    lines += [f'PARAMETER stop "{word}"' for word in words if word.isprintable() and '"' not in word]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])  # Ollama's default is a penalty that training lacked.


def _template(tokenizer: PreTrainedTokenizerBase) -> str:
    first, after_user, after_reply, answer = _between(tokenizer, "user", "assistant", "user")
    opening = _literal(first)
    try:
        before, after, _ = _between(tokenizer, "system", "user")
        system = f"{_literal(before)}{{{{ .System }}}}{_literal(after)}"
        opening = f"{{{{ if .System }}}}{system}{{{{ else }}}}{opening}{{{{ end }}}}"
    except UserError:
        pass  # The template takes no system prompt.
    rest = {"answer": answer, "after_user": after_user, "after_reply": after_reply}
    return CHAT.format(opening=opening, **{name: _literal(text) for name, text in rest.items()})


def _between(tokenizer: PreTrainedTokenizerBase, *roles: str) -> list[str]:
    """What the template writes around messages of these roles."""
    template, messages = Template(tokenizer), [Message(role=role, content=MARK) for role in roles]
    text = template.apply(template.spell(messages, Dialect(template.takes_parts)), {}, prompt=True)
    if tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:  # Ollama adds it too.
        text = text.removeprefix(tokenizer.bos_token)
    if len(pieces := text.split(MARK)) != len(roles) + 1:
        raise UserError("The chat template leaves out or repeats a message, so it cannot be written for Ollama.")
    return pieces


def _literal(text: str) -> str:
    """A Go string, which can neither act as a template nor end the Modelfile's quotes."""
    escaped = re.sub(r"\\.", lambda pair: pair[0].replace('"', "x22"), json.dumps(text, ensure_ascii=False))
    return f"{{{{ {escaped} }}}}" if text else ""
