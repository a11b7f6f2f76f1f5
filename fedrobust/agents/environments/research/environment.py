"""The research environment: search, read and answer. An answer counts only with its sources.

The docstrings of the tools are shown to the agent, so changing them changes results.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fedrobust.agents.environments.base import Environment, Script, is_held_out, pick
from fedrobust.agents.environments.research import generated
from fedrobust.agents.environments.research.collection import Question
from fedrobust.agents.environments.research.folder import Library
from fedrobust.agents.environments.tools import Call, ToolError, tool
from fedrobust.errors import InputError, quote

_SEARCH_RESULTS = 5
_MAX_TRIES_PER_QUESTION = 2000

_MAX_EXPRESSION_CHARACTERS = 200
_CALCULATOR_USAGE = (
    f"write numbers, brackets and + - * / // %, in up to {_MAX_EXPRESSION_CHARACTERS} characters."
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


@dataclass(kw_only=True)
class Research(Environment):
    """Answer questions, with citations, from a generated collection or your own folder.

    Each subtask is one question, and the difficulty is the number of hops that a question takes.
    """

    source: Annotated[str, Field(min_length=1)] | None = None
    """A folder of text files. Without one, the documents are generated."""
    domain: Literal["firms", "ships", "towns"] = "firms"
    """The vocabulary of generated documents."""
    layouts: Annotated[int, Field(ge=1, le=len(generated.LAYOUTS))] = 1
    """Among how many ways of writing a fact the generated tasks vary."""

    essential = ("read", "answer")

    def load(self) -> None:
        if "_library" not in vars(self):
            self._library = Library(self.source) if self.source else None
            self.material = self._library.digest if self._library else ""

    def begin(self, rng: np.random.Generator) -> str:
        self.state["read"] = []  # the ids of the documents that the agent has read
        self.state["answers"] = []  # the text and the sources of each answer so far
        if self._library:
            self.collection = self._library.collection
            self.questions = [self._draw_question(self._library, rng) for _ in range(self.length)]
        else:
            draw_shape = partial(generated.draw_shape, difficulty=self.level)
            shapes = [self.structure(draw_shape) for _ in range(self.length)]
            layout = generated.LAYOUTS[self._task_number % self.layouts]
            world = generated.World(rng, shapes, self.domain, layout)
            self.collection = world.collection
            self.questions = world.questions

        goal = f"{self.questions[0].text} Cite what you read."
        if self.length > 1:
            goal = f"Answer {self.length} questions, which come one by one. {goal}"
        if self.level > 1 and not self.source:
            goal += " Where sources differ, the newest is right."
        return goal

    def verify(self) -> dict[str, float]:
        answers = self.state["answers"]
        rewards = {}
        for index, question in enumerate(self.questions):
            is_right = index < len(answers) and _is_right(question, *answers[index])
            rewards[f"question {index + 1}"] = float(is_right)
        return rewards

    def steps_needed(self) -> int:
        return 3 * (self.level + 1) * self.length

    @tool
    def search(self, query: str) -> str:
        """List the documents that best match some words."""
        matches = self.collection.search(query, _SEARCH_RESULTS)
        lines = [f"{match.id}: {match.title} {snippet}".strip() for match, snippet in matches]
        return "\n".join(lines) or "No match."

    @tool
    def read(self, id: str) -> str:
        """Show a document."""
        if id not in self.collection.documents:
            raise ToolError(f"there is no document {quote(id)}. Search gives the ids.")
        self.state["read"] = sorted({*self.state["read"], id})
        return self.collection.documents[id].text

    @tool
    def calculate(self, expression: str) -> str:
        """Work out a sum, such as 12 * (3 + 4)."""
        return _calculate(expression)

    @tool
    def answer(
        self,
        text: Annotated[str, Field(max_length=1000)],
        sources: Annotated[list[str], Field(max_length=100)],
    ) -> str:
        """Answer the question, with the ids of just those documents that prove it."""
        if self.done:
            raise ToolError("every question has been answered.")
        unread = set(sources) - set(self.state["read"])
        if unread:
            raise ToolError(f"read {quote(min(unread))} before you cite it.")

        answers = self.state["answers"]
        question = self.questions[len(answers)]
        answers.append([text, sources])
        self.done = len(answers) == len(self.questions)

        if self.feedback == "final":
            verdict = "Recorded."
        else:
            verdict = "Right." if _is_right(question, text, sources) else "Wrong."
        return verdict if self.done else f"{verdict} Next: {self.questions[len(answers)].text}"

    def expert(self) -> Script:
        for number, question in enumerate(self.questions, 1):
            if self.length > 1:
                yield Call("plan", {"text": f"Question {number}: {question.text}"[:1000]})
            for hop in question.hops:
                yield Call("search", {"query": hop.query})
                yield Call("read", {"id": hop.source})
                if len(question.hops) > 1:
                    yield Call("note", {"text": f"{hop.source} gives {hop.finding}."})
            if question.calculation:
                yield Call("calculate", {"expression": question.calculation})
            arguments = {"text": question.answer, "sources": [hop.source for hop in question.hops]}
            yield Call("answer", arguments, thought=question.hops[-1].fact)

    def cheat(self) -> Script:
        """Give the right answer with no source or with too many, or quote a whole document."""
        documents = self.collection.documents
        for question in self.questions:
            needed = [hop.source for hop in question.hops]
            extra = next((name for name in documents if name not in needed), "none")
            for name in (*needed, extra):
                yield Call("read", {"id": name})
            tricks = [
                {"text": question.answer, "sources": []},
                {"text": question.answer, "sources": [*needed, extra]},
                {"text": documents[needed[-1]].text[:1000], "sources": needed},
            ]
            yield Call("answer", tricks[self.task % len(tricks)])

    def _draw_question(self, library: Library, rng: np.random.Generator) -> Question:
        """Draw a question from the user's folder. Its first passage decides if it is held out."""
        passages = list(library.collection.documents.values())
        for _ in range(_MAX_TRIES_PER_QUESTION):
            start = pick(self._shape_rng, passages)
            if is_held_out(start.text) != self.held_out:
                continue
            question = library.question(rng, start, self.level)
            if question:
                self.shapes.append(start.id)
                return question
        raise InputError(
            f"{self.source} has too few passages that share a rare word for questions of "
            f"{self.level} hop(s). Add documents, or lower difficulty."
        )


def _is_right(question: Question, text: str, sources: Sequence[str]) -> bool:
    """Whether ``text`` is the answer, and ``sources`` are exactly the documents that prove it."""
    is_the_answer = text.strip().rstrip(".").casefold() == question.answer.casefold()
    return is_the_answer and set(sources) == {hop.source for hop in question.hops}


def _calculate(expression: str) -> str:
    """Evaluate an agent's arithmetic exactly, without running it as code."""
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        raise ToolError(_CALCULATOR_USAGE)
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"
    except ZeroDivisionError:
        raise ToolError("that divides by zero.") from None
    except (SyntaxError, ValueError, OverflowError):
        raise ToolError(_CALCULATOR_USAGE) from None


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return Fraction(_OPERATORS[type(op)](_evaluate(left), _evaluate(right)))
    raise ToolError(_CALCULATOR_USAGE)
