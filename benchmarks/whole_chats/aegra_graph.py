"""The graph that Aegra serves: one node, which calls the stand-in as a LangChain chat model."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.whole_chats.model import generate


class StandIn(BaseChatModel):
    @property
    def _llm_type(self):
        return "stand-in"

    def _generate(self, *_, **__):
        raise NotImplementedError("This model only streams.")

    async def _astream(self, messages, *_, **__):
        async for token in generate(messages[-1].text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=token))


_MODEL = StandIn()


async def answer(state):
    return {"messages": [await _MODEL.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
