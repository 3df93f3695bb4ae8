%% This module routes by topic. The broker's own topic index leaves out exchanges of other types.
%%
%% Each node has a tree of the binding keys with wildcards. The tree finds the keys that match a routing key, and
%% the broker's index by binding key then finds their destinations. So a key that stays in the tree after its last
%% binding has gone does no harm, and only a new key has to reach every node at once.
%%
%% A row is {{Exchange, Words}, Key, AddedAt}, with the words in reverse. Key is the binding key that ends at that
%% row, or `none`. The row with no words says that the exchange's tree is complete.
-module(xdelay_shim_topics).
-behaviour(gen_server).
-export([route/2, add/2, refresh_later/1]).
-export([start_link/0, init/1, handle_call/3, handle_cast/2, handle_info/2]).

-record(binding, {source, key, destination, args}).

%% The state holds the exchanges whose trees may have unused rows, each with the number of prunings to come.
-type stale() :: #{rabbit_exchange:name() => 1 | 2}.

-spec route(rabbit_exchange:name(), [binary()]) -> list().
route(X, RoutingKeys) ->
    ets:member(xdelay_shim_topics, {X, []}) orelse gen_server:call(xdelay_shim_topics, {build, X}, infinity),
    Keys = lists:foldl(fun(Key, Found) -> match(X, [], none, words(Key), Found) end, RoutingKeys, RoutingKeys),
    [with_key(Destination, Key) || Key <- Keys, Destination <- rabbit_router:match_routing_key(X, [Key])].

%% MQTT needs the binding key to find the options of a subscription.
with_key({resource, _, queue, <<"mqtt-subscription-", _/binary>>} = Queue, Key) -> {Queue, Key};
with_key(Destination, _) -> Destination.

match(X, Path, Key, Words, Found) ->
    Here = case Words of
        [] -> [Key || Key =/= none] ++ Found;
        [Word | Rest] -> follow(X, [<<"*">> | Path], [Rest], follow(X, [Word | Path], [Rest], Found))
    end,
    follow(X, [<<"#">> | Path], {tails, Words}, Here).

follow(X, Path, Rests, Found) ->
    case ets:lookup(xdelay_shim_topics, {X, Path}) of
        [] -> Found;
        [{_, Key, _}] -> lists:foldl(fun(Rest, Acc) -> match(X, Path, Key, Rest, Acc) end, Found, expand(Rests))
    end.

expand({tails, Words}) -> [lists:nthtail(Skipped, Words) || Skipped <- lists:seq(0, length(Words))];
expand(Rests) -> Rests.

words(<<>>) -> [];
words(Key) -> binary:split(Key, <<".">>, [global]).

%% A node that does not answer in time still gets the request, unless it is disconnected.
-spec add(rabbit_exchange:name(), binary()) -> ok.
add(X, Key) ->
    has_wildcard(Key) andalso gen_server:multi_call(xdelay_shim:nodes(), xdelay_shim_topics, {add, X, Key}, 5000),
    ok.

-spec refresh_later(rabbit_exchange:name()) -> abcast.
refresh_later(X) ->
    gen_server:abcast(xdelay_shim_topics, {stale, X}).

has_wildcard(Key) ->
    binary:match(Key, [<<"*">>, <<"#">>]) =/= nomatch.

-spec start_link() -> gen_server:start_ret().
start_link() ->
    gen_server:start_link({local, xdelay_shim_topics}, xdelay_shim_topics, [], []).

-spec init([]) -> {ok, stale()}.
init([]) ->
    ets:new(xdelay_shim_topics, [named_table, {read_concurrency, true}]),
    ok = net_kernel:monitor_nodes(true),
    handle_info({nodeup, node()}, #{}),
    {noreply, Stale} = handle_info(prune, #{}),
    {ok, Stale}.

-spec handle_call(term(), gen_server:from(), stale()) -> {reply, ok, stale()}.
handle_call({build, X}, _, Stale) ->
    ets:member(xdelay_shim_topics, {X, []}) orelse build(X),
    {reply, ok, Stale};
handle_call({add, X, Key}, _, Stale) ->
    insert(X, Key),
    {reply, ok, Stale}.

-spec handle_cast({stale, rabbit_exchange:name()}, stale()) -> {noreply, stale()}.
handle_cast({stale, X}, Stale) ->
    {noreply, Stale#{X => 2}}.

-spec handle_info(term(), stale()) -> {noreply, stale()}.
%% Bindings that were added during a partition reach this node's copy of the metadata some time after it ends.
handle_info({nodeup, _}, Stale) ->
    [erlang:send_after(Seconds * 1000, self(), rebuild) || Seconds <- [0, 1, 2, 4, 8, 16, 32, 64, 128]],
    {noreply, Stale};
handle_info(rebuild, Stale) ->
    ets:match_delete(xdelay_shim_topics, {{'_', []}, '_', '_'}),
    {noreply, Stale};
%% A recent row stays, because its binding may not have reached this node yet.
handle_info(prune, Stale) ->
    Old = erlang:monotonic_time(second) - 60,
    [build(X) || X <- maps:keys(Stale), rabbit_exchange:exists(X)],
    ets:select_delete(xdelay_shim_topics, [{{{'$1', '_'}, '_', '$2'},
                                            [{is_map_key, '$1', {const, Stale}}, {'<', '$2', Old}], [true]}]),
    erlang:send_after(300000, self(), prune),
    {noreply, maps:from_list([{X, 1} || {X, 2} <- maps:to_list(Stale)])};
handle_info(_, Stale) ->
    {noreply, Stale}.

build(X) ->
    [insert(X, Key) || #binding{key = Key} <- rabbit_binding:list_for_source(X), has_wildcard(Key)],
    ets:insert(xdelay_shim_topics, {{X, []}, none, erlang:monotonic_time(second)}).

insert(X, Key) ->
    Now = erlang:monotonic_time(second),
    Add = fun(Word, Parent) ->
        Row = {X, [Word | Parent]},
        ets:update_element(xdelay_shim_topics, Row, {3, Now}) orelse ets:insert(xdelay_shim_topics, {Row, none, Now}),
        [Word | Parent]
    end,
    ets:update_element(xdelay_shim_topics, {X, lists:foldl(Add, [], words(Key))}, {2, Key}).
